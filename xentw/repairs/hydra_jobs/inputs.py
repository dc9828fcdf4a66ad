"""The files that a job reads. It runs in its own folder, but their paths were typed in another."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from xentw import files

if TYPE_CHECKING:
    from fairseq.dataclass.configs import FairseqConfig

_LISTS = ("task.data", "criterion.teacher", "criterion.teacher_data")  # of shards, or of an ensemble
_FILES = (
    "criterion.class_weights",
    "criterion.smoothing_prior",
    "checkpoint.finetune_from_model",
    "checkpoint.restore_file",
)
_KEYWORDS = {"criterion.smoothing_prior": "unigram", "checkpoint.restore_file": "checkpoint_last.pt"}


def find(cfg: "FairseqConfig", key: str) -> list[str]:
    """The paths under `key`, each as it stands if the job can open it, and else from where the command was typed.

    The job's own checkpoints may have the name of an input, such as a teacher. They count only as a file to restore.
    """
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    launch = Path(HydraConfig.get().runtime.cwd) if HydraConfig.initialized() else Path()
    save_dir = Path(OmegaConf.select(cfg, "checkpoint.save_dir") or "checkpoints").resolve()
    found = []
    for path in _paths(cfg, key):
        is_output = Path(path).resolve().parent == save_dir and key != "checkpoint.restore_file"
        stands = Path(path).exists() and not is_output
        found.append(path if stands or not (launch / path).exists() else str(launch / path))
    return found


def anchor(cfg: "FairseqConfig") -> None:
    """Change the paths in `cfg` to ones that the job can open."""
    from omegaconf import OmegaConf

    for key in (*_LISTS, *_FILES, "common.user_dir"):
        found = find(cfg, key)
        if found != _paths(cfg, key):
            OmegaConf.update(cfg, key, os.pathsep.join(found), merge=False)


def digests(cfg: "FairseqConfig", sweep: Path, save_dir: Path) -> dict[str, str]:
    """A digest of the contents of each input that `cfg` names, by its key.

    A folder's contents are its files and those of its direct subfolders, less hidden files and the sweep's own output.
    """
    found = {}
    for key in (*_LISTS, *_FILES):
        parts = []
        for path in find(cfg, key):
            top = Path(path).resolve()
            for file in sorted([top, *top.glob("*"), *top.glob("*/*")]):
                is_output = file.parent == save_dir or (file.is_relative_to(sweep) and sweep.is_relative_to(top))
                if file.is_file() and not is_output and (file == top or not file.name.startswith(".")):
                    name = "" if file == top else file.relative_to(top).as_posix()
                    parts.append(name + files.digest([file]))
        if len(parts) == 1:
            found[key] = parts.pop()
        elif parts:
            found[key] = hashlib.sha256(os.fsencode("\n".join(parts))).hexdigest()
    return found


def _paths(cfg: "FairseqConfig", key: str) -> list[str]:
    from omegaconf import OmegaConf

    value = OmegaConf.select(cfg, key)
    if not isinstance(value, str) or value in ("", _KEYWORDS.get(key)):
        return []
    return value.split(os.pathsep) if key in _LISTS else [value]
