"""Name the right criterion when one for tokens is given a classification task.

That task's config refers to keys of its criterion's, so fairseq would fail on a missing key before it builds either.
"""

from typing import Any

from fairseq.criterions import CRITERION_REGISTRY
from fairseq.tasks import TASK_REGISTRY
from fairseq.tasks.sentence_prediction import SentencePredictionTask

from xentw.criterions.label_smoothed_xent_w import LabelSmoothedXentWCriterion
from xentw.repairs.patching import Call, Patches, around, repair


@repair("fairseq.dataclass.utils", is_feature=True)
def task_check(module: Any) -> Patches:
    """Name the right criterion when one for tokens is given a classification task."""

    def check_flags(call: Call, args: Any) -> Any:
        _check(getattr(args, "task", None), args)
        return call()

    def check_hydra_config(call: Call, cfg: Any) -> Any:
        _check(getattr(cfg, "_name", None), getattr(cfg, "_parent", None))
        return call()

    yield around(module, "override_module_args", check_flags)
    yield around(module, "merge_with_parent", check_hydra_config)


def _check(task: Any, settings: Any) -> None:
    if not issubclass(TASK_REGISTRY.get(str(task), object), SentencePredictionTask):
        return
    criterion = getattr(settings, "criterion", None)
    name = str(getattr(criterion, "_name", criterion))
    if issubclass(CRITERION_REGISTRY.get(name, object), LabelSmoothedXentWCriterion):
        raise ValueError(
            f"{name} scores tokens, but the task {task} has one label a sentence: "
            "use --criterion sentence_prediction_xent_w"
        )
