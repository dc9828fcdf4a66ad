"""The files that a job reads. It runs in its own folder, but their paths were typed in another."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fairseq.dataclass.configs import FairseqConfig


@dataclass(frozen=True)
class _Input:
    key: str
    keyword: str | None = None  # a value that is no path
    is_list: bool = False  # shards, or an ensemble
    is_edited: bool = False  # a small file that people change between runs


_INPUTS = (
    _Input("task.data", is_list=True),
    _Input("criterion.class_weights", is_edited=True),
    _Input("criterion.smoothing_prior", keyword="unigram", is_edited=True),
    _Input("criterion.teacher", is_list=True),
    _Input("criterion.teacher_data", is_list=True),
    _Input("checkpoint.finetune_from_model"),
    _Input("checkpoint.restore_file", keyword="checkpoint_last.pt"),
    _Input("common.user_dir"),
)


@dataclass(frozen=True)
class Places:
    working: Path  # where the job runs
    launch: Path  # where the command was typed

    @classmethod
    def here(cls) -> "Places":
        """Those of this process, inside a job or not."""
        from hydra.core.hydra_config import HydraConfig

        launch = Path(HydraConfig.get().runtime.cwd) if HydraConfig.initialized() else Path.cwd()
        return cls(working=Path.cwd(), launch=launch)

    def find(self, path: str) -> str:
        """`path` as it stands if the job can open it, and else from the launch folder if it is there."""
        if not (self.working / path).exists() and (self.launch / path).exists():
            return str(self.launch / path)
        return path


def anchor(cfg: "FairseqConfig", places: Places) -> None:
    """Change the paths in `cfg` to ones that the job can open."""
    from omegaconf import OmegaConf

    for listed in _INPUTS:
        paths = _paths(cfg, listed)
        found = [places.find(path) for path in paths]
        if found != paths:
            OmegaConf.update(cfg, listed.key, os.pathsep.join(found), merge=False)


def digests(cfg: "FairseqConfig", places: Places) -> dict[str, str]:
    """A digest of each file of weights that `cfg` names, by its key."""
    found = {}
    for listed in _INPUTS:
        if not listed.is_edited:
            continue
        for path in _paths(cfg, listed):
            file = places.working / places.find(path)
            if file.is_file():
                found[listed.key] = hashlib.sha256(file.read_bytes()).hexdigest()
    return found


def _paths(cfg: "FairseqConfig", listed: _Input) -> list[str]:
    from omegaconf import OmegaConf

    value = OmegaConf.select(cfg, listed.key)
    if not isinstance(value, str) or value == listed.keyword:
        return []
    return value.split(os.pathsep) if listed.is_list else [value]
