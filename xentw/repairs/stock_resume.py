"""Resume a stock criterion's checkpoint under its xentw counterpart, with the optimizer's state kept.

The trainer compares criterions by class name, and would otherwise demand `--reset-optimizer`.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from xentw.repairs import training
from xentw.repairs.patching import around

TARGET = "fairseq.checkpoint_utils"


def install(checkpoint_utils: ModuleType) -> bool:
    @around(checkpoint_utils, "load_checkpoint_to_cpu")
    def rename_criterion(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = original(*args, **kwargs)
        trainer = training.current_trainer()
        if training.uses_xentw(trainer):
            criterion = trainer.get_criterion()
            last_run = state["optimizer_history"][-1]
            stock_name = last_run["criterion_name"]
            if stock_name in criterion.resumes_from:
                training.logger.info("accepting a checkpoint of %s as one of this criterion", stock_name)
                last_run["criterion_name"] = type(criterion).__name__
        return state

    return True
