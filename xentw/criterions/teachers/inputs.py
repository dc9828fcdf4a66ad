"""What a model was trained to read: its kind of task, its directions of translation, and its tags."""

from dataclasses import dataclass
from typing import Any

from fairseq.tasks import TASK_REGISTRY, FairseqTask
from fairseq.tasks.denoising import DenoisingTask
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.tasks.masked_lm import MaskedLMTask
from fairseq.tasks.multilingual_translation import MultilingualTranslationTask
from fairseq.tasks.speech_to_text import SpeechToTextTask
from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from xentw.corpora.settings import Flags, settings
from xentw.criterions.flags import flag_name

TRANSLATION = "a translation model"
_KINDS: dict[type[FairseqTask], str] = {
    TranslationTask: TRANSLATION,
    TranslationMultiSimpleEpochTask: TRANSLATION,
    MultilingualTranslationTask: TRANSLATION,
    LanguageModelingTask: "a language model",
    MaskedLMTask: "a masked language model",
    DenoisingTask: "a denoising model",
    SpeechToTextTask: "a speech model",
}
# Each adds a token to the model's input, or moves its targets, and leaves the dictionary as it is.
_SWITCHES = ("lang_tok_replacing_bos_eos", "prepend_bos", "add_bos_token", "self_target", "past_target")


@dataclass(frozen=True, kw_only=True)
class Inputs:
    kind: str | None  # None under a task that xentw does not know
    directions: list[str]  # such as "de-en". Empty where there are none, or they are not recorded
    tags: list[str]  # the flags that add tags, as they are typed

    @classmethod
    def of_task(cls, task: FairseqTask) -> "Inputs":
        return cls._of(type(task), settings(task))

    @classmethod
    def of_options(cls, options: Flags) -> "Inputs":
        """From a checkpoint's `cfg.task`."""
        return cls._of(task_class(options), options)

    @classmethod
    def _of(cls, task: type[FairseqTask], options: Flags) -> "Inputs":
        kind = next((kind for base, kind in _KINDS.items() if issubclass(task, base)), None)
        return cls(kind=kind, directions=_directions(options), tags=_tags(task, options))


def check_inputs(teacher: Inputs, student: Inputs) -> None:
    """Raise ValueError if the student's batches are not of the sort that the teacher knows."""
    if teacher.kind and student.kind and teacher.kind != student.kind:
        raise ValueError(f"it is {teacher.kind}, and the student is {student.kind}: use a teacher of the same task")
    unknown = [direction for direction in student.directions if direction not in teacher.directions]
    if teacher.directions and unknown:
        raise ValueError(
            f"it translates {', '.join(teacher.directions)}, but not the student's {', '.join(unknown)}: use a teacher "
            "for that direction or, if only the names differ, binarise with the teacher's names of the languages"
        )
    if teacher.tags != student.tags:
        theirs = " ".join(teacher.tags) or "no tags"
        ours = " ".join(student.tags) or "no tags"
        raise ValueError(f"it reads sentences with {theirs}, and the student with {ours}: give the student the same")


def option(options: Flags | None, name: str) -> Any:
    """The value of a flag, or None if the task has no such flag."""
    return getattr(options, name, None)


def task_class(options: Flags) -> type[FairseqTask]:
    """The task that saved `options`, or the base class if it is from a `--user-dir` that is not loaded."""
    return TASK_REGISTRY.get(option(options, "_name"), FairseqTask)


def _directions(options: Flags) -> list[str]:
    source = option(options, "source_lang")
    target = option(options, "target_lang")
    if source and target:
        return [f"{source}-{target}"]
    pairs = option(options, "lang_pairs") or []
    return sorted(pairs.split(",") if isinstance(pairs, str) else pairs)


def _tags(task: type[FairseqTask], options: Flags) -> list[str]:
    encoder_tag = option(options, "encoder_langtok")
    decoder_tag = option(options, "decoder_langtok")
    by_corpus = option(options, "langtoks") or {}
    if "main" in by_corpus:  # It overrules the two flags.
        encoder_tag, decoder_tag = by_corpus["main"]

    tags = []
    if issubclass(task, TranslationFromPretrainedBARTTask):
        tags.append("--task translation_from_pretrained_bart")
    if encoder_tag:
        tags.append(f"--encoder-langtok {encoder_tag}")
    if decoder_tag:
        tags.append("--decoder-langtok")
    return tags + [flag_name(name) for name in _SWITCHES if option(options, name)]
