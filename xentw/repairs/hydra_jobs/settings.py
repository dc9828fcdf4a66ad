"""Which differences between two configs make them different jobs."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from omegaconf import DictConfig

# With a higher limit, a job goes on as it would have. 0 and less stand for no limit.
_LIMITS = ("optimization.max_epoch", "optimization.max_update", "optimization.stop_time_hours", "checkpoint.patience")
# How keys begin that change what is logged or kept, or how the same loss is computed.
_HARMLESS = (
    "common.log_",
    "common.tensorboard_",
    "common.wandb_",
    "dataset.num_workers",
    "checkpoint.keep_",
    "criterion.fuse_projection",
    "criterion.loss_backend",
    "criterion.recompute_logits",
)
_COUNTS = "criterion.class_counts"


def flatten(config: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """The values of nested mappings, by dotted key.

    >>> flatten({"model": {"encoder": {"layers": 3}}})
    {'model.encoder.layers': 3}
    """
    values: dict[str, object] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            values |= flatten(value, f"{prefix}{key}.")
        else:
            values[f"{prefix}{key}"] = value
    return values


def changes(old_config: "DictConfig", new_config: "DictConfig", apart_from: Collection[str] = ()) -> list[str]:
    """A phrase for each setting by which `new_config` would not go on with the job that had `old_config`."""
    # Listing a key at its default changes nothing.
    defaults = _defaults(new_config)
    old = defaults | _values(old_config)
    new = defaults | _values(new_config)
    groups_with_defaults = {_group(key) for key in defaults if not key.endswith("._name")}

    found = []
    for key in old | new:
        is_retired = key not in new and _group(key) in groups_with_defaults
        if not is_retired and key not in apart_from and not _is_same_job(key, old.get(key), new.get(key)):
            found.append(f"{key} was {old.get(key)!r}, and is now {new.get(key)!r}")
    return found


def state_old_counts(old_config: "DictConfig", new_config: "DictConfig", checkpoint: Path) -> None:
    """Migrate the config of a job of 0.1.0, which took the dictionary's counts and had no key to say so."""
    from fairseq.checkpoint_utils import load_checkpoint_to_cpu
    from omegaconf import OmegaConf

    old = _values(old_config)
    if _values(new_config).get(_COUNTS) != "dictionary" or old.get(_COUNTS) is not None:
        return
    if checkpoint.exists():  # Reading upgrades its config.
        counts = OmegaConf.select(load_checkpoint_to_cpu(str(checkpoint))["cfg"], _COUNTS)
    else:
        counts = old.get(_COUNTS, "dictionary")
    OmegaConf.update(old_config, _COUNTS, counts, merge=False)


def _is_same_job(key: str, before: object, after: object) -> bool:
    if before == after or key.startswith(_HARMLESS):
        return True
    if key == _COUNTS:  # Unset, the counts are the data's.
        return (before or "data") == (after or "data")
    if key in _LIMITS and isinstance(before, int | float) and isinstance(after, int | float):
        return after <= 0 or 0 < before < after
    return False


def _group(key: str) -> str:
    group, _, _ = key.partition(".")
    return group


def _values(config: "DictConfig") -> dict[str, object]:
    """As they would be read back from a `config.yaml`."""
    from omegaconf import OmegaConf

    return flatten(OmegaConf.to_container(OmegaConf.create(OmegaConf.to_yaml(config))))


def _defaults(config: "DictConfig") -> dict[str, object]:
    """Those of the task, the model, the criterion and the other parts that `config` chooses by name."""
    from fairseq.dataclass.initialize import add_defaults
    from omegaconf import OmegaConf

    names = {key: name for key, name in _values(config).items() if key == f"{_group(key)}._name" and name}
    parts = OmegaConf.create({_group(key): {"_name": name} for key, name in names.items()})
    add_defaults(parts)
    return _values(parts)
