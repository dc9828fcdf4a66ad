"""Keep a sweep from resuming earlier jobs under other settings, which would be credited with their scores."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fairseq.dataclass.initialize import add_defaults
from hydra.core import utils
from omegaconf import OmegaConf

from xentw.sweeps.runs import flatten, read_run

# With a higher limit, a job goes on as it would have. 0 and less stand for no limit.
_LIMITS = ("optimization.max_epoch", "optimization.max_update", "optimization.stop_time_hours", "checkpoint.patience")
_HARMLESS = ("common.log_", "common.tensorboard_", "common.wandb_", "dataset.num_workers", "checkpoint.keep_")


def _settings(config: Any) -> dict[str, Any]:
    """With the defaults filled in, so that listing a key at its default changes nothing."""
    config = OmegaConf.create(OmegaConf.to_yaml(config))
    add_defaults(config)
    return dict(flatten(OmegaConf.to_container(config, enum_to_str=True)))


def changes(old_config: Any, new_config: Any) -> Iterator[str]:
    old, new = _settings(old_config), _settings(new_config)
    for key in old | new:
        before, after = old.get(key), new.get(key)
        if key in _LIMITS and isinstance(before, int | float) and isinstance(after, int | float):
            before = after if after <= 0 or 0 < before < after else before
        if before != after and not key.startswith(_HARMLESS):
            yield f"{key} was {old.get(key)}, and is now {new.get(key)}"


def guard_used_folders() -> None:
    """Hydra overwrites its notes on a sweep and on a job before the job's function is called, so step in there."""
    save_sweep, save_job = OmegaConf.save, utils._save_config
    earlier_notes: dict[Path, bytes] = {}

    def remember_sweep(config: Any, f: Any, **options: Any) -> None:
        if str(f).endswith("multirun.yaml") and Path(f).exists():
            earlier_notes[Path(f).absolute()] = Path(f).read_bytes()
        save_sweep(config, f, **options)

    def check_job(config: Any, filename: str, output_dir: Path) -> None:
        old, job = output_dir / filename, output_dir.absolute().parent
        used = filename == "config.yaml" and (any(job.rglob("checkpoint*.pt")) or read_run(job).validations)
        if used and old.exists() and (found := "; ".join(changes(OmegaConf.load(old), config))):
            for path, contents in earlier_notes.items():
                path.write_bytes(contents)
            sys.exit(f"xentw sweep: error: {job} holds a job with other settings ({found}); name a new hydra.sweep.dir")
        save_job(config, filename, output_dir)

    OmegaConf.save, utils._save_config = staticmethod(remember_sweep), check_job
