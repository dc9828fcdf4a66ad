"""Stop when ranks read different class weights, and warn when a resumed run's weights have changed.

fairseq neither compares nor saves the state of a criterion that has no parameters.
"""

import hashlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from xentw.repairs import training
from xentw.repairs.patching import around

TARGET = "fairseq.trainer"

_KEY = "xentw_weights_digest"  # In a checkpoint's `extra_state`.


def install(trainer_module: ModuleType) -> bool:
    @around(trainer_module.Trainer, "__init__")
    def compare_ranks(original: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        if not training.uses_xentw(trainer) or trainer.data_parallel_world_size == 1:
            return
        fingerprint = hashlib.sha256(trainer.get_criterion().weights_digest.encode()).digest()
        mine = torch.tensor(list(fingerprint), dtype=torch.int32, device=trainer.device)
        group = trainer.data_parallel_process_group
        everyone = trainer_module.distributed_utils.all_gather(mine, group, return_tensor=True).tolist()
        if differing := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
            raise ValueError(
                f"the class weights or smoothing prior of ranks {differing} differ from those of rank 0: "
                "give every rank the same flags, weight files and dictionary"
            )

    @around(trainer_module.Trainer, "state_dict")
    def save(original: Callable[[Any], Any], trainer: Any) -> Any:
        state = original(trainer)
        if training.uses_xentw(trainer):
            state["extra_state"][_KEY] = trainer.get_criterion().weights_digest
        return state

    @around(trainer_module.Trainer, "load_checkpoint")
    def compare_with_saved(original: Callable[..., Any], trainer: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
        extra_state = original(trainer, filename, *args, **kwargs)
        saved = (extra_state or {}).get(_KEY)
        # With the optimizer reset the count of updates is 0: that is fine-tuning, where new weights are no surprise.
        resumed = saved is not None and training.uses_xentw(trainer) and trainer.get_num_updates() > 0
        if resumed and saved != trainer.get_criterion().weights_digest:
            training.logger.warning(
                "the class weights or smoothing prior have changed since %s was saved: training goes on with the new "
                "ones, so `loss`, and a best checkpoint chosen by it, are not comparable with earlier ones",
                filename,
            )
        return extra_state

    return True
