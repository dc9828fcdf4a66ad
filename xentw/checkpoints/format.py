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

VERSION = 3
KEY = "xentw"  # in a checkpoint's `extra_state`

State = dict[str, Any]  # a checkpoint, as fairseq saves it


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """What a run's config does not say. It is stored as plain data, so that fairseq alone reads the file."""

    weights_digest: str | None = None  # of the class weights and the prior. None under a criterion of fairseq's
    facts: dict[str, str] = dataclasses.field(default_factory=dict)  # the task's and criterion's `checkpoint_facts`
    dictionaries: dict[str, str] = dataclasses.field(default_factory=dict)  # digests by side, if known
    began_in_version: int = VERSION  # the format of the run's first checkpoint. A resume hands it on
    divides_by_all_tokens: bool = False  # whether a masked language model's scores count the unmasked tokens too

    @classmethod
    def of(cls, state: State) -> "Record":
        """The record in `state`, which the loader has upgraded. It is empty if xentw did not write that checkpoint."""
        stored = dict(state.get("extra_state", {}).get(KEY, {}))
        stored.pop("version", None)
        return cls(**stored)

    def store(self, state: State) -> None:
        """Put this record into `state`."""
        state["extra_state"][KEY] = {"version": VERSION, **dataclasses.asdict(self)}


def upgrade(state: State) -> None:
    """Change `state`, fresh from the file, into what today's xentw would have written for the same run.

    A checkpoint that xentw did not write is left as it is.

    >>> state = {"cfg": {"criterion": {}, "task": {}}, "extra_state": {"xentw_weights_digest": "f00d"}}
    >>> upgrade(state)
    >>> state["cfg"]["criterion"], Record.of(state).began_in_version
    ({'class_counts': 'dictionary'}, 1)
    """
    version = _version(state)
    if version is None or version == VERSION:
        return
    if version > VERSION:
        raise ValueError(f"this checkpoint has xentw's format {version}, and {VERSION} is known here: upgrade xentw")

    extra_state = state["extra_state"]
    criterion = _options(state["cfg"]["criterion"])
    task = _options(state["cfg"]["task"])
    if version == 1:
        criterion["class_counts"] = "dictionary"  # There was no other source of counts.
    record = Record(
        weights_digest=extra_state.pop("xentw_weights_digest"),
        facts=extra_state.pop("xentw_facts", {}),
        began_in_version=version,
        divides_by_all_tokens=version == 1 and str(task.get("_name")).endswith("masked_lm"),
    )
    record.store(state)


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


def _options(section: dict[str, Any] | Namespace) -> dict[str, Any]:
    return vars(section) if isinstance(section, Namespace) else section
