"""Name the right criterion when one for tokens is given a task that it cannot serve.

The classification task's config refers to keys of its criterion's, so fairseq would fail on a missing key before it
builds either. Hence the check is made where fairseq reads the configs.
"""

from argparse import Namespace
from types import ModuleType

from fairseq.criterions import CRITERION_REGISTRY
from fairseq.tasks import TASK_REGISTRY
from fairseq.tasks.sentence_prediction import SentencePredictionTask
from fairseq.tasks.translation_lev import TranslationLevenshteinTask
from omegaconf import DictConfig

from xentw.checkpoints.format import drop_retired_flags
from xentw.criterions.label_smoothed_xent_w import LabelSmoothedXentWCriterion
from xentw.repairs.patching import Call, Patches, around, repair

_OTHER_TASKS = {
    SentencePredictionTask: "has one label a sentence: use --criterion sentence_prediction_xent_w",
    TranslationLevenshteinTask: "trains non-autoregressive models, which have their own loss: use --criterion nat_loss",
}


@repair("fairseq.dataclass.utils", is_feature=True)
def task_check(module: ModuleType) -> Patches:
    """Name the right criterion when one for tokens is given a classification or non-autoregressive task."""

    def check_flags(call: Call, args: Namespace | None) -> object:
        _check(getattr(args, "task", None), getattr(args, "criterion", None))
        return call()

    def check_hydra_config(call: Call, cfg: DictConfig) -> object:
        drop_retired_flags(cfg)
        # `cfg` is each section in turn, and only the task's has a task's name.
        criterion = getattr(getattr(cfg, "_parent", None), "criterion", None)
        _check(getattr(cfg, "_name", None), getattr(criterion, "_name", criterion))
        return call()

    yield around(module, "override_module_args", check_flags)
    yield around(module, "merge_with_parent", check_hydra_config)


def _check(task_name: object, criterion_name: object) -> None:
    task = TASK_REGISTRY.get(str(task_name), object)
    criterion = CRITERION_REGISTRY.get(str(criterion_name), object)
    if not issubclass(criterion, LabelSmoothedXentWCriterion):
        return
    if criterion.forward is not LabelSmoothedXentWCriterion.forward:
        return  # a subclass with its own `forward` may call any model
    for other_task, complaint in _OTHER_TASKS.items():
        if issubclass(task, other_task):
            raise ValueError(f"{criterion_name} scores tokens, but the task {task_name} {complaint}")
