"""The files that a job reads. It runs in its own folder, but their paths were typed in another."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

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
_BLOCK_BYTES = 1 << 20


def find(path: str) -> str:
    """`path` as it stands if the job can open it, and else from the folder where the command was typed."""
    from hydra.core.hydra_config import HydraConfig

    if Path(path).exists() or not HydraConfig.initialized():
        return path
    as_typed = Path(HydraConfig.get().runtime.cwd, path)
    return str(as_typed) if as_typed.exists() else path


def anchor(cfg: "FairseqConfig") -> None:
    """Change the paths in `cfg` to ones that the job can open."""
    from omegaconf import OmegaConf

    for key in (*_LISTS, *_FILES, "common.user_dir"):
        paths = _paths(cfg, key)
        found = [find(path) for path in paths]
        if found != paths:
            OmegaConf.update(cfg, key, os.pathsep.join(found), merge=False)


def digests(cfg: "FairseqConfig", sweep: Path, save_dir: Path) -> dict[str, str]:
    """A digest of the contents of each input that `cfg` names, by its key.

    A folder's contents are its files and those of its direct subfolders, less what the sweep itself writes there.
    """
    found = {}
    for key in (*_LISTS, *_FILES):
        parts = []
        for path in _paths(cfg, key):
            top = Path(find(path)).resolve()
            for file in sorted([top, *top.glob("*"), *top.glob("*/*")]):
                is_output = file.parent == save_dir or (file.is_relative_to(sweep) and sweep.is_relative_to(top))
                if file.is_file() and not is_output:
                    name = "" if file == top else file.relative_to(top).as_posix()
                    parts.append(name + _file_digest(file))
        if len(parts) == 1:
            found[key] = parts.pop()
        elif parts:
            found[key] = hashlib.sha256(os.fsencode("\n".join(parts))).hexdigest()
    return found


def _file_digest(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def _paths(cfg: "FairseqConfig", key: str) -> list[str]:
    from omegaconf import OmegaConf

    value = OmegaConf.select(cfg, key)
    if not isinstance(value, str) or value in ("", _KEYWORDS.get(key)):
        return []
    return value.split(os.pathsep) if key in _LISTS else [value]
