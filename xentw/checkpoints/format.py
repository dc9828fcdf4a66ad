"""What xentw adds to a checkpoint of fairseq's, and the one function that brings older checkpoints up to date.

| version | written by | in `extra_state` |
|---|---|---|
| 1 | xentw 0.1.0 | `xentw_weights_digest` |
| 2 | xentw 0.2.0 | that, and `xentw_facts` |
| 3 | xentw 0.3.0 | `xentw`: the version, those two, and digests of the dictionaries and the validation lengths |
| 4 | later ones | `xentw`: the version, and the fields of `Record` |
"""

import contextlib
from argparse import Namespace
from dataclasses import asdict, dataclass, field
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from xentw import metrics

VERSION = 4
KEY = "xentw"  # in a checkpoint's `extra_state`
PATIENCE_KEY = "xentw_patience"  # there too: the best score that `--patience` has seen, and the validations since

State = dict[str, Any]  # a checkpoint, as fairseq saves it


@dataclass(frozen=True, kw_only=True)
class Record:
    """What a run's config does not say. It is stored as plain data, so that fairseq alone reads the file."""

    weights_digest: str | None = None  # of the class weights and the prior. None under a criterion of fairseq's
    facts: dict[str, str] = field(default_factory=dict)  # the task's and the criterion's `checkpoint_facts`
    dictionaries: dict[str, str] = field(default_factory=dict)  # digests by side, if known
    speech: dict[str, list[str]] = field(default_factory=dict)  # a speech task's language tags and directions
    validation: dict[str, str] = field(default_factory=dict)  # digests of the first subset's "lengths" and "tokens"
    old_formula: str | None = None  # what an older xentw computed otherwise in the stored best score

    @classmethod
    def of(cls, state: State) -> "Record":
        """The record in `state`, which the loader has upgraded. It is empty if xentw did not write that checkpoint."""
        stored = dict((state.get("extra_state") or {}).get(KEY, {}))
        stored.pop("version", None)
        return cls(**stored)

    def store(self, state: State) -> None:
        """Put this record into `state`."""
        state["extra_state"][KEY] = {"version": VERSION, **asdict(self)}


def section(cfg: DictConfig | dict[str, Any] | None, name: str) -> dict[str, Any]:
    """The options in the part `name` of a run's config. Where `cfg` is plain data they are its own, and not a copy.

    >>> section({"model": Namespace(arch="lstm")}, "model"), section({}, "model")
    ({'arch': 'lstm'}, {})
    """
    part = cfg.get(name, None) if cfg else None
    if OmegaConf.is_config(part):
        return OmegaConf.to_container(part, resolve=True, enum_to_str=True)
    if isinstance(part, Namespace):
        return vars(part)
    return part or {}


def upgrade(state: State) -> None:
    """Change `state`, fresh from the file, into what today's xentw would have written for the same run.

    A checkpoint that xentw did not write is left as it is.

    >>> criterion = {"_name": "label_smoothed_xent_w", "class_weight_scheme": "inverse"}
    >>> state = {"cfg": {"criterion": criterion, "task": {}}, "extra_state": {"xentw_weights_digest": "f00d"}}
    >>> upgrade(state)
    >>> criterion["class_counts"], Record.of(state).weights_digest
    ('dictionary', 'f00d')
    """
    version = _version(state)
    if version is None or version == VERSION:
        return
    if version > VERSION:
        raise ValueError(f"this checkpoint has xentw's format {version}, and {VERSION} is known here: upgrade xentw")

    extra_state = state["extra_state"]
    if version == 3:
        stored = extra_state[KEY]
        lengths = stored["validation_data"]
        record = Record(
            weights_digest=stored["weights_digest"],
            facts=stored["facts"],
            dictionaries=stored["dictionaries"],
            validation={"lengths": lengths} if lengths else {},
        )
    else:
        record = Record(
            weights_digest=extra_state.pop("xentw_weights_digest"),
            facts=extra_state.pop("xentw_facts", {}),
            old_formula=_old_formula(state["cfg"], version),
        )
    record.store(state)
    if record.weights_digest is not None:
        _upgrade_flags(section(state["cfg"], "criterion"), version)


def uses_counts(criterion: dict[str, Any]) -> bool:
    """Whether the criterion with these options depends on how often each class is a target."""
    has_scheme = criterion.get("class_weight_scheme") is not None
    return has_scheme or criterion.get("smoothing_prior") == "unigram" or bool(criterion.get("report_frequency_bands"))


def drop_retired_flags(criterion: object) -> None:
    """Delete what a criterion once took and ignored from a stored config's part, since fairseq rejects unknown keys.

    >>> criterion = {"_name": "sentence_prediction_xent_w", "class_counts": "data", "z_loss": 0.1}
    >>> drop_retired_flags(criterion)
    >>> criterion
    {'_name': 'sentence_prediction_xent_w', 'z_loss': 0.1}
    """
    if not isinstance(criterion, dict | DictConfig) or criterion.get("_name", None) != "sentence_prediction_xent_w":
        return
    with open_dict(criterion) if isinstance(criterion, DictConfig) else contextlib.nullcontext():
        criterion.pop("class_counts", None)
        if criterion.get("corpus_weights", None) is None:  # the only value that ever ran
            criterion.pop("corpus_weights", None)


def _version(state: State) -> int | None:
    """The first two formats stored no number, so this is the one place that tells them by their keys."""
    extra_state = state.get("extra_state") or {}
    if KEY in extra_state:
        return extra_state[KEY]["version"]
    if "xentw_facts" in extra_state:
        return 2
    if "xentw_weights_digest" in extra_state:
        return 1
    return None


def _upgrade_flags(criterion: dict[str, Any], version: int) -> None:
    """Say where the counts came from, and turn off the flags that did nothing, which are now refused."""
    if criterion.get("smoothing_prior") and not criterion.get("label_smoothing"):
        criterion["smoothing_prior"] = None
    if version == 1 or criterion.get("class_counts") == "dictionary":
        criterion["class_counts"] = "dictionary" if uses_counts(criterion) else "data"
    drop_retired_flags(criterion)


def _old_formula(cfg: dict[str, Any], version: int) -> str | None:
    """Name what format 1 or 2 computed otherwise than today, if the best score of the run `cfg` depends on it."""
    criterion = section(cfg, "criterion")
    metric = section(cfg, "checkpoint").get("best_checkpoint_metric", "loss")
    is_masked_lm = str(section(cfg, "task").get("_name")).endswith("masked_lm")
    has_weights = criterion.get("class_weights") or criterion.get("class_weight_scheme")
    if version == 1 and is_masked_lm and metrics.higher_is_better(metric) is False:
        return "the count of masked targets"
    if metrics.is_of_a_band(metric):
        return "the band of <unk>"
    if metrics.is_training_loss(metric) and criterion.get("z_loss") and has_weights:
        return "the weights of the z-loss"
    return None
