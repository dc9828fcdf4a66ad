"""Checkpoints of untrained models that are far from uniform, written in this process, and criterions that use them."""

import logging

import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from omegaconf import OmegaConf

from tests.support.training import TRANSFORMER
from xentw.checkpoints.dictionaries import dictionary_digests
from xentw.checkpoints.format import Record
from xentw.checkpoints.loading import read_plain
from xentw.cli import teach as teach_command
from xentw.corpora.speech import speech_inputs
from xentw.criterions.named_terms import (
    LabelSmoothedXentWWithDistillationConfig,
    LabelSmoothedXentWWithDistillationCriterion,
)
from xentw.criterions.teachers import open_teacher
from xentw.criterions.teachers.teacher import Student

DISTILLATION = "label_smoothed_xent_w_with_distillation"
WIDER = [*TRANSFORMER, "--encoder-embed-dim", "24", "--decoder-embed-dim", "24", "--dropout", "0.3"]
ASKS_FOR_THE_FOLDER = "Name the data folder that it was trained on with --teacher-data"
EVERY_CLASS = 10_000  # as --top-k


def save_teacher(path, data, model, *flags, seed=7, stock=False):
    """Write what a teacher needs of a checkpoint, and return the model. With `stock`, as fairseq without xentw does."""
    flags = [str(data), *model, "--save-dir", str(path.parent), *map(str, flags)]
    level = logging.root.level
    cfg = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), flags))
    logging.root.setLevel(level)
    torch.manual_seed(seed)
    task = tasks.setup_task(cfg.task)
    built = task.build_model(cfg.model)
    for parameter in built.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    state = {
        "cfg": OmegaConf.to_container(cfg, resolve=True, enum_to_str=True),
        "model": built.state_dict(),
        "optimizer_history": [{"criterion_name": "CrossEntropyCriterion", "lr_scheduler_state": {}, "num_updates": 1}],
        "extra_state": {},
    }
    if not stock:
        Record(dictionaries=dictionary_digests(task), speech=speech_inputs(task)).store(state)
    torch.save(state, path)
    return built.eval()


def with_options(checkpoint, path, section, **changes):
    """Copy `checkpoint` to `path`, with other options in one section of its config."""
    state = read_plain(checkpoint)
    saved = state["cfg"][section]
    (saved if isinstance(saved, dict) else vars(saved)).update(changes)
    torch.save(state, path)
    return path


def distillation(task, teacher, **flags):
    flags = {"sentence_avg": False, "label_smoothing": 0.1, "teacher": teacher and str(teacher)} | flags
    cfg = LabelSmoothedXentWWithDistillationConfig(_name=DISTILLATION, **flags)
    return LabelSmoothedXentWWithDistillationCriterion(cfg, task)


def opened(task, teacher, data=None):
    return open_teacher(str(teacher), task, data=data, temperature=1.0)


def meet(teacher, built, *splits):
    """Check `teacher` against those splits of what `build` made, as the trainer does before the first update."""
    limits = dict.fromkeys(splits, built.task.max_positions())
    teacher.check_student(Student(task=built.task, model=built.model, limits=limits))


def teach(data, teacher, folder, *flags, top_k=EVERY_CLASS):
    """Run `xentw teach` in this process."""
    arguments = [data, "--teacher", teacher, "--top-k", top_k, "-o", folder, "--cpu", *flags]
    assert teach_command.main([str(argument) for argument in arguments]) == 0
    return folder
