"""Flags that a criterion once took and ignored. fairseq rejects a key that a criterion lacks, so stored ones go."""

from collections.abc import MutableMapping
from types import ModuleType

from omegaconf import DictConfig, open_dict

from xentw.repairs.patching import Call, Patches, around, repair

# By the criterion's name: each key, and the values that it could have had in a run.
_RETIRED = {"sentence_prediction_xent_w": {"class_counts": ("data", "dictionary"), "corpus_weights": (None,)}}


def drop_retired_flags(criterion: MutableMapping[str, object]) -> None:
    """Delete them from `criterion`, that part of a stored config.

    >>> criterion = {"_name": "sentence_prediction_xent_w", "class_counts": "data", "z_loss": 0.1}
    >>> drop_retired_flags(criterion)
    >>> criterion
    {'_name': 'sentence_prediction_xent_w', 'z_loss': 0.1}
    """
    for key, harmless_values in _RETIRED.get(str(criterion.get("_name")), {}).items():
        if key in criterion.keys() and criterion[key] in harmless_values:  # noqa: SIM118 (OmegaConf's `in` differs)
            del criterion[key]


@repair("fairseq.dataclass.utils", is_feature=True)
def stored_configs(module: ModuleType) -> Patches:
    """Accept a Hydra config that lists a flag which its criterion used to ignore."""

    def without_them(call: Call, cfg: object) -> object:
        if isinstance(cfg, DictConfig) and "_name" in cfg:
            with open_dict(cfg):
                drop_retired_flags(cfg)
        return call()

    yield around(module, "merge_with_parent", without_them)
