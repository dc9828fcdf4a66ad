"""Name the right criterion when one for tokens is given a classification task.

That task reads keys from its criterion's config, so it would fail on a missing key before any criterion is built.
"""

from collections.abc import Callable
from typing import Any

from fairseq import tasks
from fairseq.criterions import CRITERION_REGISTRY
from fairseq.tasks.sentence_prediction import SentencePredictionTask

from xentw.criterions.label_smoothed import LabelSmoothedXentWCriterion
from xentw.repairs.patching import around


@around(tasks, "setup_task")
def _check_criterion(original: Callable[..., Any], cfg: Any, **keywords: Any) -> Any:
    task = getattr(cfg, "_name", None)
    if issubclass(tasks.TASK_REGISTRY.get(task, object), SentencePredictionTask):
        criterion = getattr(getattr(getattr(cfg, "_parent", None), "criterion", None), "_name", None)
        if issubclass(CRITERION_REGISTRY.get(criterion, object), LabelSmoothedXentWCriterion):
            raise ValueError(
                f"{criterion} scores tokens, but the task {task} has one label a sentence: "
                "use --criterion sentence_prediction_xent_w"
            )
    return original(cfg, **keywords)
