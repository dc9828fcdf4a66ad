"""The run that a config carries on, for whatever must know of it before fairseq has loaded the checkpoint."""

from typing import Any

from fairseq.criterions import CRITERION_REGISTRY
from fairseq.file_io import PathManager
from omegaconf import DictConfig

from xentw.checkpoints.format import Record, section
from xentw.checkpoints.loading import STORED_DIGEST_KEY, read_plain
from xentw.checkpoints.runs import Run


def resumed_run(cfg: DictConfig) -> Run | None:
    """The run of the checkpoint that `cfg`, a whole config, was read from, or that training with it will resume.

    None if training starts anew, or fine-tunes.

    >>> from omegaconf import OmegaConf
    >>> resumed_run(OmegaConf.create({"checkpoint": {"save_dir": "a folder that is not there"}})) is None
    True
    """
    if STORED_DIGEST_KEY in cfg:
        criterion = CRITERION_REGISTRY[cfg.criterion._name]
        return Run(criterion_class=criterion.__name__, cfg=cfg, record=Record(weights_digest=cfg[STORED_DIGEST_KEY]))
    options = section(cfg, "checkpoint")
    if "save_dir" not in options or options.get("reset_optimizer"):
        return None
    path = _restored_file(options, section(cfg, "distributed_training"))
    if path is None or not PathManager.isfile(path):
        return None
    return run_in(path)


def run_in(path: str) -> Run | None:
    """The run that wrote the checkpoint at `path`, whose tensors are not read. None if it is another kind of file."""
    state = read_plain(PathManager.get_local_path(path), mmap=True)
    if not isinstance(state, dict) or not state.get("optimizer_history"):
        return None
    return Run.of_checkpoint(state)


def _restored_file(options: dict[str, Any], distributed: dict[str, Any]) -> str | None:
    suffix = options.get("checkpoint_suffix") or ""
    if distributed.get("ddp_backend") == "fully_sharded" and distributed.get("use_sharded_state"):
        suffix += "-shard0"
    named = options.get("restore_file", "checkpoint_last.pt")
    if named != "checkpoint_last.pt":
        return named.replace(".pt", f"{suffix}.pt")
    last = f"{options['save_dir']}/checkpoint_last{suffix}.pt"
    return last if PathManager.exists(last) else options.get("continue_once")
