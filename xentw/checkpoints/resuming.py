"""What xentw's criterions add to saving and resuming.

fairseq knows a criterion by its class name, and neither saves nor compares the state of one that has no parameters. A
criterion or a task that depends on more than its config, such as a file's content, names that in `checkpoint_facts`, a
dictionary from a noun ("teacher") to a string. A fact is saved, compared on a resume, and compared between ranks.
"""

import hashlib
import logging
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.distributed import utils as distributed

from xentw.checkpoints import best_checkpoint, loading  # noqa: F401
from xentw.checkpoints.dictionaries import dictionary_digests
from xentw.checkpoints.format import Record
from xentw.checkpoints.runs import WEIGHTS, Run, family
from xentw.repairs.patching import Call, Patches, around, repair, swapped

logger = logging.getLogger("xentw")


@repair("fairseq.trainer", is_feature=True)
def resuming(module: Any) -> Patches:
    """Resume across stock and xentw criterions, notice changed weights, and keep the best checkpoint honest."""
    yield around(module.Trainer, "state_dict", _save)
    yield around(module.Trainer, "load_checkpoint", _load)


def _save(call: Call, self: Any) -> Any:
    state = call()
    digest = getattr(self.get_criterion(), "weights_digest", None)
    Record(weights_digest=digest, facts=_facts(self), dictionaries=dictionary_digests(self.task)).store(state)
    return state


def _facts(trainer: Any) -> dict[str, str]:
    return {**getattr(trainer.task, "checkpoint_facts", {}), **getattr(trainer.get_criterion(), "checkpoint_facts", {})}


def _load(call: Call, self: Any, filename: str) -> Any:
    """Every run passes here once, before its first update, whether or not there is a checkpoint."""
    criterion = self.get_criterion()
    now = Run(type(criterion).__name__, self.cfg, getattr(criterion, "weights_digest", None), _facts(self))
    if now.is_xentw and self.data_parallel_world_size > 1:
        _compare_ranks(self, now)
    if now.is_xentw and self.is_data_parallel_master:
        best_checkpoint.check_metric(now)
    read = checkpoint_utils.load_checkpoint_to_cpu
    found: list[tuple[Run, list[str]]] = []

    # Only rank 0 may read the file. It then sends the state on, with these changes.
    def read_and_adapt(path: str, *args: Any, **kwargs: Any) -> Any:
        state = read(path, *args, **kwargs)
        if path == filename and (now.is_xentw or Record.of(state).weights_digest is not None):
            before = Run.of_checkpoint(state)
            if before.name != now.name and _resumes(before.name, criterion):
                logger.info("accepting a checkpoint of %s as one of this criterion", before.name)
                state["optimizer_history"][-1]["criterion_name"] = now.name
            changes = best_checkpoint.changes(before, now)
            had_a_best = bool(changes) and best_checkpoint.forget(state, now)
            found.append((before, changes if had_a_best else []))
        return state

    with swapped(checkpoint_utils, "load_checkpoint_to_cpu", read_and_adapt):
        extra_state = call()
    for before, changes in found:
        # With the optimizer reset the count of updates is 0: that is fine-tuning, where new weights are no surprise.
        is_resumed = self.get_num_updates() > 0
        if is_resumed and self.is_data_parallel_master:
            _warn_of_changed_facts(before, now, filename)
        if changes and self.should_save_checkpoint_on_current_rank:
            best_checkpoint.set_aside(self, before, changes, is_resumed)
    return extra_state


def _resumes(saved_name: str, criterion: Any) -> bool:
    """Whether the optimizer's state carries over. It covers a criterion's parameters, so there must be none."""
    is_kin = family(saved_name) == family(type(criterion).__name__)
    return (is_kin or saved_name in getattr(criterion, "resumes_from", ())) and not list(criterion.parameters())


def _compare_ranks(trainer: Any, now: Run) -> None:
    fingerprint = hashlib.sha256(repr((now.digest, sorted(now.facts.items()))).encode()).digest()
    mine = torch.tensor(list(fingerprint), dtype=torch.int32, device=trainer.device)
    everyone = distributed.all_gather(mine, trainer.data_parallel_process_group, return_tensor=True).tolist()
    if differing := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
        raise ValueError(
            f"the {' or '.join([WEIGHTS, *now.facts])} of ranks {differing} differ from those of rank 0: "
            "give every rank the same flags, weight files and dictionary"
        )


def _warn_of_changed_facts(before: Run, now: Run, filename: str) -> None:
    if before.is_xentw and now.is_xentw and before.digest != now.digest:
        counted = now.criterion.get("class_weight_scheme") or now.criterion.get("smoothing_prior") == "unigram"
        new_counts = counted and "class_counts" not in before.criterion and now.criterion.get("class_counts") == "data"
        logger.warning(
            "the %s have changed since %s was saved: training goes on with the new ones%s",
            WEIGHTS,
            filename,
            ". That run took its counts from the dictionary: add --class-counts dictionary to keep its weights"
            if new_counts
            else "",
        )
    for name in before.changed_facts(now):
        logger.warning("the %s changed since %s was saved: training goes on with the change", name, filename)
