"""The value of --corpus-weights."""

import math
from collections.abc import Sequence

import torch


def corpus_weights(text: str, names: Sequence[str]) -> torch.Tensor:
    """One float32 weight for each of `names`, from `NAME=W,...`. A corpus that is not named weighs 1."""
    given: dict[str, float] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        name, _, value = (part.strip() for part in entry.rpartition("="))
        try:
            weight = float(value) if name else None
        except ValueError:
            weight = None
        if weight is None:
            raise ValueError(f"--corpus-weights takes NAME=WEIGHT,... with decimal points, but has {entry!r}")
        if name not in names:
            raise ValueError(f"--corpus-weights names {name!r}, but the corpora are {', '.join(names)}")
        if name in given:
            raise ValueError(f"--corpus-weights names {name!r} twice")
        if math.isnan(weight) or not 0 <= weight <= torch.finfo(torch.float32).max:
            raise ValueError(f"--corpus-weights: a weight must be finite and not negative, but it has {entry!r}")
        given[name] = weight
    weights = torch.tensor([given.get(name, 1.0) for name in names], dtype=torch.float32)
    if not weights.any():
        raise ValueError("--corpus-weights: every corpus weighs 0, so nothing would be learned")
    return weights
