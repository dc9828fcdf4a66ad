"""What xentw adds to a checkpoint of fairseq's, and the one function that brings older checkpoints up to date.

| version | written by | in `extra_state` |
|---|---|---|
| 1 | xentw 0.1.0 | `xentw_weights_digest` |
| 2 | xentw 0.2.0 | that, and `xentw_facts` |
| 3 | later ones | `xentw`: the version, and the fields of `Record` |
"""

import dataclasses
from argparse import Namespace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from xentw.checkpoints.retired_flags import drop_retired_flags

VERSION = 3
KEY = "xentw"  # in a checkpoint's `extra_state`

# What an older xentw computed otherwise, so that its scores do not compare with today's.
ALL_TOKENS_COUNTED = "the count of masked targets"
UNK_IN_A_BAND = "the band of <unk>"
UNWEIGHTED_Z_LOSS = "the weights of the z-loss"

State = dict[str, Any]  # a checkpoint, as fairseq saves it


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """What a run's config does not say. It is stored as plain data, so that fairseq alone reads the file."""

    weights_digest: str | None = None  # of the class weights and the prior. None under a criterion of fairseq's
    facts: dict[str, str] = dataclasses.field(default_factory=dict)  # the task's and criterion's `checkpoint_facts`
    dictionaries: dict[str, str] = dataclasses.field(default_factory=dict)  # digests by side, if known
    validation_data: str | None = None  # a digest of the lengths of the first validation subset's examples
    old_formulas: list[str] = dataclasses.field(default_factory=list)  # those above, behind the stored scores

    @classmethod
    def of(cls, state: State) -> "Record":
        """The record in `state`, which the loader has upgraded. It is empty if xentw did not write that checkpoint."""
        stored = dict((state.get("extra_state") or {}).get(KEY, {}))
        stored.pop("version", None)
        return cls(**stored)

    def store(self, state: State) -> None:
        """Put this record into `state`."""
        state["extra_state"][KEY] = {"version": VERSION, **dataclasses.asdict(self)}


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
    criterion = section(state["cfg"], "criterion")
    task = section(state["cfg"], "task")
    old_formulas = []

    if version == 1:
        has_scheme = criterion.get("class_weight_scheme") is not None
        has_unigram_prior = criterion.get("smoothing_prior") == "unigram"
        used_counts = has_scheme or has_unigram_prior or criterion.get("report_frequency_bands")
        criterion["class_counts"] = "dictionary" if used_counts else "data"
        if str(task.get("_name")).endswith("masked_lm"):
            old_formulas.append(ALL_TOKENS_COUNTED)

    if criterion.get("report_frequency_bands"):
        old_formulas.append(UNK_IN_A_BAND)
    if criterion.get("z_loss") and (criterion.get("class_weights") or criterion.get("class_weight_scheme")):
        old_formulas.append(UNWEIGHTED_Z_LOSS)
    drop_retired_flags(criterion)

    digest = extra_state.pop("xentw_weights_digest")
    facts = extra_state.pop("xentw_facts", {})
    Record(weights_digest=digest, facts=facts, old_formulas=old_formulas).store(state)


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
