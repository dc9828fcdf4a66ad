"""Name the right criterion when one for tokens is given a classification task.

That task reads keys from its criterion's config, so it would fail on a missing key before any criterion is built.
"""

from typing import Any

from fairseq import tasks
from fairseq.criterions import CRITERION_REGISTRY
from fairseq.tasks.sentence_prediction import SentencePredictionTask

from xentw.criterions.label_smoothed import LabelSmoothedXentWCriterion
from xentw.repairs.patching import Call, Patches, around, repair


@repair("fairseq.tasks", is_feature=True)
def task_check(module: Any) -> Patches:
    """Name the right criterion when one for tokens is given a classification task."""
    yield around(module, "setup_task", _check_criterion)


def _check_criterion(call: Call, cfg: Any) -> Any:
    task = getattr(cfg, "_name", None)
    if issubclass(tasks.TASK_REGISTRY.get(task, object), SentencePredictionTask):
        criterion = getattr(getattr(getattr(cfg, "_parent", None), "criterion", None), "_name", None)
        if issubclass(CRITERION_REGISTRY.get(criterion, object), LabelSmoothedXentWCriterion):
            raise ValueError(
                f"{criterion} scores tokens, but the task {task} has one label a sentence: "
                "use --criterion sentence_prediction_xent_w"
            )
    return call()
