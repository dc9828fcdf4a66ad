"""The task under which `xentw teach` reads the data: the teacher's own, but for the flags that the user gives."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from fairseq import options, tasks, utils
from fairseq.tasks import TASK_REGISTRY, FairseqTask

from xentw.corpora.settings import Flags
from xentw.criterions.flags import flag_name
from xentw.criterions.teachers.corpora import SAVED_TASKS
from xentw.criterions.teachers.inputs import option, task_class

# The teacher's flags that decide what a batch holds. A task takes those of them that it has.
_INHERITED = """
    source_lang target_lang max_source_positions max_target_positions truncate_source prepend_bos config_yaml
    lang_pairs langs lang_dict fixed_dictionary source_dict target_dict
    encoder_langtok decoder_langtok lang_tok_style lang_tok_replacing_bos_eos langtoks_specs
""".split()


def students_task(saved: Flags, data: str, train_subset: str, flags: Sequence[str]) -> tuple[FairseqTask, Namespace]:
    """The task of a teacher's `saved` options on the folders `data`, and all its flags. `flags` overrule `saved`."""
    for folder in utils.split_paths(data):
        if not Path(folder).is_dir():
            raise FileNotFoundError(f"{folder}: no such folder")
    own = option(saved, "_name") if task_class(saved) is not FairseqTask else "translation"
    name = options.get_parser("xentw teach", own).parse_known_args(flags)[0].task
    if not issubclass(TASK_REGISTRY[name], SAVED_TASKS):
        raise ValueError(f"a teacher can be saved for translation and speech_to_text, not for {name}: use it live")

    parser = options.get_parser("xentw teach", name)
    options.add_dataset_args(parser, train=True)
    inherited = _inherited_flags(saved)
    words = [data, "--train-subset", train_subset, *inherited, *flags]
    arguments, left_over = options.parse_args_and_arch(parser, words, parse_known=True)
    if unknown := [word for word in left_over if word in flags]:
        raise ValueError(f"neither this command nor the task {name} takes {' '.join(unknown)}")
    try:
        return tasks.setup_task(arguments), arguments
    except Exception as error:  # fairseq's tasks raise all kinds, the bare one too
        raise ValueError(f"the task {name} cannot be set up on {data}: {error}. Add training's task flags") from error


def _inherited_flags(saved: Flags) -> list[str]:
    flags = []
    for name in _INHERITED:
        value = option(saved, name)
        if value is True:
            flags.append(flag_name(name))
        elif isinstance(value, list | tuple):
            flags.append(f"{flag_name(name)}={','.join(value)}")
        elif value:
            flags.append(f"{flag_name(name)}={value}")
    return flags
