"""Stop ranks that have read different files, since together they would train a loss that nobody asked for."""

import hashlib

import torch
from fairseq.distributed import utils as distributed
from fairseq.trainer import Trainer

from xentw.checkpoints.runs import WEIGHTS, Run


def compare_ranks(trainer: Trainer, run: Run) -> None:
    """Raise ValueError on every rank, unless all have the same weights, facts and dictionaries as rank 0."""
    facts = {WEIGHTS: str(run.digest), **run.record.facts}
    facts |= {f"{side} dictionary": digest for side, digest in run.record.dictionaries.items()}
    names = sorted(facts)
    # First, because the ranks can only compare as many facts as they all have.
    _compare(trainer, "flags about weights and teachers", repr(names))
    for name in names:
        _compare(trainer, name, facts[name])


def _compare(trainer: Trainer, name: str, value: str) -> None:
    fingerprint = hashlib.sha256(value.encode()).digest()
    mine = torch.tensor(list(fingerprint), dtype=torch.int32, device=trainer.device)
    everyone = distributed.all_gather(mine, trainer.data_parallel_process_group, return_tensor=True).tolist()
    differing = [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]
    if differing:
        raise ValueError(
            f"the {name} of ranks {differing} differ from those of rank 0: "
            "give every rank the same flags, weight files and dictionary"
        )
