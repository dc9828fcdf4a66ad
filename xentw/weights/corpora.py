"""The value of --corpus-weights."""

from collections.abc import Sequence

import torch

from xentw.weights.numbers import is_number, parse_weight


def corpus_weights(text: str, names: Sequence[str]) -> torch.Tensor:
    """One float32 weight for each of `names`, from `NAME=W,...`. A corpus that is not named weighs 1.

    >>> corpus_weights("en-fr=0.5", ["en-de", "en-fr"])
    tensor([1.0000, 0.5000])
    """
    given: dict[str, float] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        name, _, spelling = map(str.strip, entry.rpartition("="))
        if not name or not is_number(spelling):
            raise ValueError(f"--corpus-weights takes NAME=WEIGHT,... with decimal points, but has {entry!r}")
        if name not in names:
            raise ValueError(f"--corpus-weights names {name!r}, but the corpora are {', '.join(names)}")
        if name in given:
            raise ValueError(f"--corpus-weights names {name!r} twice")
        given[name] = parse_weight(spelling, f"--corpus-weights {name}", {"."})
    weights = torch.tensor([given.get(name, 1.0) for name in names], dtype=torch.float32)
    if not weights.any():
        raise ValueError("--corpus-weights: every corpus weighs 0, so nothing would be learned")
    return weights
