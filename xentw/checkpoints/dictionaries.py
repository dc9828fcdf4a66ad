"""Digests of dictionaries, by which a checkpoint says what its token ids stand for."""

import hashlib
import json

from fairseq.data import Dictionary
from fairseq.tasks import FairseqTask

SIDES = ("source", "target")


def dictionary_digest(dictionary: Dictionary) -> str:
    """A digest of the tokens of `dictionary`, in their order. Their counts play no part.

    >>> first, second = Dictionary(), Dictionary()
    >>> first.add_symbol("cat", n=1), second.add_symbol("cat", n=9)
    (4, 4)
    >>> dictionary_digest(first) == dictionary_digest(second)
    True
    """
    tokens = [dictionary[index] for index in range(len(dictionary))]
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()


def dictionary_digests(task: FairseqTask) -> dict[str, str]:
    """The digests of the "source" and "target" dictionaries of `task`. A side that it does not have is left out.

    >>> from types import SimpleNamespace
    >>> list(dictionary_digests(SimpleNamespace(source_dictionary=None, target_dictionary=Dictionary())))
    ['target']
    """
    digests = {}
    for side in SIDES:
        try:
            dictionary = getattr(task, f"{side}_dictionary")
        except (AttributeError, LookupError, NotImplementedError):  # as tasks of many languages, or of none, answer
            continue
        if isinstance(dictionary, Dictionary):
            digests[side] = dictionary_digest(dictionary)
    return digests
