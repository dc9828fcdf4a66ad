"""What a model was trained to read: its kind of task, its directions of translation, its tags and its tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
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

from xentw.checkpoints.dictionaries import SIDES, dictionary_digests
from xentw.corpora.settings import Flags, settings
from xentw.corpora.speech import speech_inputs
from xentw.criterions.flags import flag_name

TRANSLATION = "a translation model"
SPEECH = "a speech model"
_KINDS: dict[type[FairseqTask], str] = {
    TranslationTask: TRANSLATION,
    TranslationMultiSimpleEpochTask: TRANSLATION,
    MultilingualTranslationTask: TRANSLATION,
    LanguageModelingTask: "a language model",
    MaskedLMTask: "a masked language model",
    DenoisingTask: "a denoising model",
    SpeechToTextTask: SPEECH,
}
# Each adds a token to the model's input, or moves its targets, and leaves the dictionary as it is.
_SWITCHES = ("lang_tok_replacing_bos_eos", "prepend_bos", "add_bos_token", "self_target", "past_target")


@dataclass(frozen=True, kw_only=True)
class Inputs:
    kind: str | None  # None under a task that xentw does not know
    directions: list[str]  # such as "de-en", or "*-en" from any language. Empty where none is known
    tags: list[str]  # the flags or lines of a config that add tags, as they are typed

    @classmethod
    def of_task(cls, task: FairseqTask) -> "Inputs":
        return cls._of(type(task), settings(task), speech_inputs(task))

    @classmethod
    def of_options(cls, options: Flags, speech: Mapping[str, list[str]] | None = None) -> "Inputs":
        """From a checkpoint's `cfg.task`, and what it records of a speech task."""
        return cls._of(task_class(options), options, speech)

    @classmethod
    def _of(cls, task: type[FairseqTask], options: Flags, speech: Mapping[str, list[str]] | None) -> "Inputs":
        if speech:
            return cls(kind=SPEECH, directions=speech["directions"], tags=speech["tags"])
        kind = next((kind for base, kind in _KINDS.items() if issubclass(task, base)), None)
        return cls(kind=kind, directions=_directions(options), tags=_tags(task, options))


def check_inputs(teacher: Inputs, student: Inputs) -> None:
    """Raise ValueError if the student's batches are not of the sort that the teacher knows."""
    if (teacher.kind, student.kind) == (TRANSLATION, SPEECH):
        raise ValueError("it reads text: save it for this student with `xentw teach --task speech_to_text`")
    if teacher.kind and student.kind and teacher.kind != student.kind:
        raise ValueError(f"it is {teacher.kind}, and the student is {student.kind}: use a teacher of the same task")
    unknown = [ours for ours in student.directions if not any(_agree(ours, theirs) for theirs in teacher.directions)]
    if teacher.directions and unknown:
        raise ValueError(
            f"it translates {', '.join(teacher.directions)}, but not the student's {', '.join(unknown)}: use a teacher "
            "for that direction or, if only the names differ, give the student's languages the teacher's names"
        )
    if teacher.tags != student.tags:
        theirs = " ".join(teacher.tags) or "no tags"
        ours = " ".join(student.tags) or "no tags"
        raise ValueError(f"it reads sentences with {theirs}, and the student with {ours}: give the student the same")


def check_digests(teacher: Mapping[str, str], student: FairseqTask) -> None:
    """Raise ValueError unless `teacher`, digests by side, are those of the student's dictionaries."""
    ours = dictionary_digests(student)
    for side in reversed(SIDES):
        if teacher.get(side) != ours.get(side):
            remedy = "binarise the student's data with the teacher's --srcdict and --tgtdict"
            if isinstance(student, SpeechToTextTask):
                remedy = f"make the teacher's the vocab_filename in {student.args.config_yaml}"
            if isinstance(student, TranslationMultiSimpleEpochTask):
                remedy += ", and give the student and `xentw teach` the same --lang-pairs and --langs"
            raise ValueError(
                f"it has another {side} dictionary than the student, or the same tokens in another order: {remedy}"
            )


def option(options: Flags | None, name: str) -> Any:
    """The value of a flag, or None if the task has no such flag."""
    return getattr(options, name, None)


def task_class(options: Flags) -> type[FairseqTask]:
    """The task that saved `options`, or the base class if it is from a `--user-dir` that is not loaded."""
    return TASK_REGISTRY.get(option(options, "_name"), FairseqTask)


def _agree(first: str, second: str) -> bool:
    """Whether two directions are the same, but for a source language that one of them does not state."""
    return first == second or fnmatchcase(first, second) or fnmatchcase(second, first)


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
