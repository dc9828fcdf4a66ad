"""The task under which `xentw teach` reads the data: the teacher's own, but for the flags that the user gives."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from fairseq import options, tasks, utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.tasks import TASK_REGISTRY, FairseqTask
from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from xentw.corpora.settings import Flags
from xentw.criterions.flags import flag_name
from xentw.criterions.teachers.checkpoint import read_teacher
from xentw.criterions.teachers.corpora import TRANSLATION_TASKS
from xentw.criterions.teachers.inputs import TRANSLATION, Inputs, option, task_class

_FOR_ALL = ("source_lang", "target_lang", "max_source_positions", "max_target_positions", "truncate_source")
_FOR_MBART = ("langs", "prepend_bos")
_FOR_MULTILINGUAL = (
    "lang_pairs",
    "langs",
    "lang_dict",
    "fixed_dictionary",
    "source_dict",
    "target_dict",
    "encoder_langtok",
    "decoder_langtok",
    "lang_tok_style",
    "lang_tok_replacing_bos_eos",
    "langtoks_specs",
)


def teachers_task(checkpoint: str, data: str, train_subset: str, flags: Sequence[str]) -> FairseqTask:
    """Set up the task of `checkpoint` on the folders `data`. `flags` are fairseq's, and overrule the teacher's."""
    for folder in utils.split_paths(data):
        if not Path(folder).is_dir():
            raise FileNotFoundError(f"{folder}: no such folder")
    saved = read_teacher(checkpoint)["cfg"].task
    kind = Inputs.of_options(saved).kind
    if kind not in (TRANSLATION, None):
        raise ValueError(f"--teacher {checkpoint} is {kind}, and only translation models can be saved: use it live")

    name = _task_name(saved, flags)
    parser = options.get_parser("xentw teach", name)
    options.add_dataset_args(parser, train=True)
    inherited = _inherited_flags(saved, TASK_REGISTRY[name])
    arguments = options.parse_args_and_arch(parser, [data, "--train-subset", train_subset, *inherited, *flags])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Hydra's, about the way in which fairseq calls it
        cfg = convert_namespace_to_omegaconf(arguments)
    try:
        return tasks.setup_task(cfg.task)
    except Exception as error:  # fairseq's tasks raise all kinds, the bare one too
        raise ValueError(f"the task {name} cannot be set up on {data}: {error}. Add training's task flags") from error


def _task_name(saved: Flags, flags: Sequence[str]) -> str:
    own = option(saved, "_name") if task_class(saved) is not FairseqTask else "translation"
    given, _ = options.get_parser("xentw teach", own).parse_known_args(flags)
    if not issubclass(TASK_REGISTRY[given.task], TRANSLATION_TASKS):
        raise ValueError(f"a teacher can be saved for the translation tasks, not for {given.task}: use it live")
    return given.task


def _inherited_flags(saved: Flags, task: type[FairseqTask]) -> list[str]:
    names = list(_FOR_ALL)
    if issubclass(task, TranslationFromPretrainedBARTTask):
        names += _FOR_MBART
    if issubclass(task, TranslationMultiSimpleEpochTask):
        names += _FOR_MULTILINGUAL

    flags = []
    for name in names:
        value = option(saved, name)
        if value is True:
            flags.append(flag_name(name))
        elif isinstance(value, list | tuple):
            flags.append(f"{flag_name(name)}={','.join(value)}")
        elif value:
            flags.append(f"{flag_name(name)}={value}")
    return flags
