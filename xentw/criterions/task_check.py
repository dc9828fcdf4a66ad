"""Check a criterion for tokens against the task and the model, where fairseq reads the configs.

The classification task's config refers to keys of its criterion's, so fairseq would fail on a missing key before it
builds either. And a command line has one flag of each name, which fairseq hands to every part that has such a field.
"""

import dataclasses
import logging
from argparse import ArgumentError, ArgumentParser, Namespace
from types import ModuleType

from fairseq.criterions import CRITERION_REGISTRY
from fairseq.models import ARCH_MODEL_REGISTRY
from fairseq.tasks import TASK_REGISTRY
from fairseq.tasks.sentence_prediction import SentencePredictionTask
from fairseq.tasks.translation_lev import TranslationLevenshteinTask
from omegaconf import DictConfig

from xentw.checkpoints.format import drop_retired_flags
from xentw.criterions.flags import flag_name, is_flag
from xentw.criterions.label_smoothed_xent_w import LabelSmoothedXentWCriterion
from xentw.criterions.token_loss import TERMS
from xentw.repairs.patching import Call, Patches, around, repair

logger = logging.getLogger("xentw")

_OTHER_TASKS = {
    SentencePredictionTask: "has one label a sentence: use --criterion sentence_prediction_xent_w",
    TranslationLevenshteinTask: "trains non-autoregressive models, which have their own loss: use --criterion nat_loss",
}


@repair("fairseq.dataclass.utils", is_feature=True)
def task_check(module: ModuleType) -> Patches:
    """Name the right criterion for a task that is not of tokens, and leave a model's or a task's own flags to it."""

    def check_flags(call: Call, args: Namespace | None) -> object:
        _check(getattr(args, "task", None), getattr(args, "criterion", None))
        overrides, deletes = call()
        foreign = tuple(f"criterion.{name}=" for name in _foreign_fields(args))
        return [override for override in overrides if not override.startswith(foreign)], deletes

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


def _foreign_fields(args: Namespace | None) -> list[str]:
    """The fields of our terms whose flags are set, but belong to the model or the task, which declares them too.

    A `_with_` criterion shares the flags of its own term, as a criterion of one's own does those that it offers.
    """
    criterion = CRITERION_REGISTRY.get(str(getattr(args, "criterion", None)), object)
    if not (issubclass(criterion, LabelSmoothedXentWCriterion) and criterion.__module__.startswith("xentw.")):
        return []
    fields = [field for term in TERMS if term is not criterion.xentw_term for field in dataclasses.fields(term.config)]
    given = [
        field.name for field in fields if is_flag(field) and getattr(args, field.name, field.default) != field.default
    ]
    if not given:
        return []
    parser = ArgumentParser()
    for owner in (ARCH_MODEL_REGISTRY.get(getattr(args, "arch", None)), TASK_REGISTRY.get(getattr(args, "task", None))):
        if owner is not None:
            owner.add_args(parser)
    foreign = []
    for name in given:
        try:
            parser.add_argument(flag_name(name))
        except ArgumentError:
            logger.warning("%s is a flag of the model or the task, so xentw leaves it to them", flag_name(name))
            foreign.append(name)
    return foreign
