"""Reach the flags of a task, and of the whole run."""

from argparse import Namespace
from typing import TypeAlias

from fairseq.dataclass import FairseqDataclass
from fairseq.tasks import FairseqTask
from omegaconf import DictConfig

Flags: TypeAlias = DictConfig | FairseqDataclass | Namespace


def settings(task: FairseqTask) -> Flags:
    """The task's flags, which an older kind of task keeps in `args`."""
    cfg = getattr(task, "cfg", None)
    if cfg is not None:
        return cfg
    return getattr(task, "args", Namespace())


def run_config(part: Flags) -> DictConfig | None:
    """The whole config, which checkpoints save, from the criterion's or the task's part. None for one built by hand."""
    root = part._get_parent() if isinstance(part, DictConfig) else None
    if isinstance(root, DictConfig) and "criterion" in root and "dataset" in root:
        return root
    return None


def train_subset(cfg: Flags, task: FairseqTask) -> str:
    """The name of the training split. `cfg` is the criterion's config."""
    root = run_config(cfg)
    for owner in (cfg, root and root.dataset, settings(task)):
        name = getattr(owner, "train_subset", None)
        if name and not name.startswith("${"):  # a config built by hand holds an unresolved reference
            return name
    return "train"
