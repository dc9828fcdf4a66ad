"""Whether a teacher's inputs and classes mean what its student's do. A teacher that differs would teach nonsense."""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto

from xentw.transformers.batches import (
    IS_CHECKED,
    TEACHER_LABEL_NAMES,
    TEACHER_TEMPERATURE,
    TEACHER_VOCABULARY,
    is_taught,
)
from xentw.transformers.collating import as_list
from xentw.transformers.head import logger
from xentw.transformers.models import config_of, head_of, pretrained_of, unwrapped
from xentw.transformers.teachers.adapters import check_base_can_teach
from xentw.transformers.teachers.loading import check_is_loaded, tokenizer_beside

CAUSAL = "a causal language model"
_TASKS = {
    CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "a masked language model": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "a classifier of sequences": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "a classifier of tokens": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}
# Heads are padded by up to about a thousand classes. Without tokenizers, a larger difference is another vocabulary.
_MOST_PADDING = 1024
# A list of names is recorded as one integer: its length, then ten digits of its CRC-32, or zeros if they are unknown.
_CHECKSUM_RANGE = 10**10


def match_teacher(
    student: nn.Module,
    teacher: nn.Module,
    student_tokenizer: PreTrainedTokenizerBase | None,
    teacher_tokenizer: PreTrainedTokenizerBase | None,
) -> list[int] | None:
    """Raise unless the live teacher fits. Return its class for each of a classifier's, if their orders differ."""
    if unwrapped(teacher) is unwrapped(student):
        check_base_can_teach(student, teacher)
        return None
    check_is_loaded(teacher)
    student_model, teacher_model = pretrained_of(student), pretrained_of(teacher)
    if student_model is None or teacher_model is None:
        return None  # Nothing is known about them, and the loss compares their shapes.

    student_task, teacher_task = task_of(student_model), task_of(teacher_model)
    if student_task is not None and teacher_task is not None and student_task != teacher_task:
        raise ValueError(
            f"the student is {student_task}, but the teacher is {teacher_task}: they must be models for the same task"
        )
    if student_tokenizer is None:
        student_tokenizer = tokenizer_beside(student_model.config)
    if teacher_tokenizer is None:
        teacher_tokenizer = tokenizer_beside(teacher_model.config)
    if student_tokenizer is not None and teacher_tokenizer is not None:
        remedy = "pass the student's tokenizer as teacher_tokenizer="
        check_tokenizers(student_tokenizer, teacher_tokenizer, remedy)
    else:
        remedy = "give the trainer both tokenizers, as processing_class= and teacher_tokenizer="
        _check_sizes(student_model.config, _vocabulary_size(teacher_model.config), remedy)
        if teacher_model.name_or_path:
            logger.warning("only the sizes of the teacher's and the student's vocabularies were compared: %s", remedy)
    if student_tokenizer is not None:
        check_reads_every_token(teacher, student_tokenizer)
    return _class_order(student_model, teacher_model) if head_of(student) is None else None


def task_of(model: PreTrainedModel) -> str | None:
    """The model's task in words, if it is a common one."""
    if model.config.is_encoder_decoder and head_of(model) is not None:
        return "a sequence-to-sequence model"
    class_names = [cls.__name__ for cls in type(model).__mro__]
    for task, mapping in _TASKS.items():
        if any(name in mapping.values() for name in class_names):
            return task
    return None


def check_tokenizers(student: PreTrainedTokenizerBase, teacher: PreTrainedTokenizerBase, remedy: str) -> None:
    """Raise unless the teacher has each of the student's tokens, but for its padding, under the same id."""
    teacher_ids = teacher.get_vocab()
    student_tokens = {index: token for token, index in student.get_vocab().items()}
    differing = [
        index
        for index, token in student_tokens.items()
        if teacher_ids.get(token) != index and index != student.pad_token_id
    ]
    if differing:
        index = min(differing)
        theirs = next((repr(token) for token, other in teacher_ids.items() if other == index), "missing")
        raise ValueError(
            f"the teacher's tokenizer differs from the student's in {len(differing)} ids: {index} is "
            f"{student_tokens[index]!r} for the student, and {theirs} for the teacher. Choose a teacher with the same "
            f"tokenizer. If the teacher does read the student's ids, {remedy}"
        )


def _vocabulary_size(config: PretrainedConfig | None) -> int | None:
    return None if config is None else getattr(config.get_text_config(), "vocab_size", None)


def _check_sizes(config: PretrainedConfig | None, teacher: int | None, remedy: str) -> None:
    student = _vocabulary_size(config)
    if student and teacher and abs(student - teacher) > _MOST_PADDING:
        raise ValueError(
            f"the student has {student} tokens and the teacher {teacher}, so they seem to have different "
            f"tokenizers. If the difference is padding, {remedy}, or save each beside its model"
        )


def check_reads_every_token(teacher: nn.Module, tokenizer: PreTrainedTokenizerBase) -> None:
    """Raise if the teacher cannot embed an ordinary token or the padding. Gemma 3 has an added one that it cannot."""
    size = _vocabulary_size(config_of(teacher))
    ordinary = set(tokenizer.get_vocab().values()) - set(tokenizer.added_tokens_decoder)
    needed = max([*ordinary, tokenizer.pad_token_id or 0])
    if size is not None and needed >= size:
        raise ValueError(
            f"the student's tokenizer has the id {needed}, but the teacher has only {size} tokens. If you have added "
            "it, call teacher.resize_token_embeddings(len(tokenizer))"
        )


def _label_names(model: nn.Module) -> list[str]:
    """A classifier's names for its classes. It is empty for other models, and for placeholders such as LABEL_0."""
    labels = getattr(config_of(model), "id2label", None)
    if not labels or head_of(model) is not None:
        return []
    names = [str(name) for _index, name in sorted(labels.items())]
    return [] if names == [f"LABEL_{index}" for index in range(len(names))] else names


def _class_order(student: PreTrainedModel, teacher: PreTrainedModel) -> list[int] | None:
    student_count, teacher_count = student.config.num_labels, teacher.config.num_labels
    if student_count != teacher_count:
        raise ValueError(f"the student has {student_count} labels and the teacher {teacher_count}: they need the same")
    student_names, teacher_names = _label_names(student), _label_names(teacher)
    if student_names == teacher_names or not student_names or not teacher_names:
        return None
    for spelling in (str, str.casefold):  # One model's POSITIVE is another's positive.
        teacher_classes = {spelling(name): index for index, name in enumerate(teacher_names)}
        wanted = [spelling(name) for name in student_names]
        if sorted(wanted) == sorted(teacher_classes):
            return [teacher_classes[name] for name in wanted]
    raise ValueError(
        f"the student's labels are {student_names[:10]}, but the teacher's are {teacher_names[:10]}: "
        "set teacher.config.id2label to the student's names for the teacher's classes"
    )


def made_with(teacher: nn.Module, tokenizer: PreTrainedTokenizerBase | None, temperature: float) -> dict[str, float]:
    """What a saved teacher's columns record. `SavedTeacherCheck` reads it."""
    columns = {TEACHER_TEMPERATURE: float(temperature)}
    if tokenizer is None:
        columns[TEACHER_VOCABULARY] = (_vocabulary_size(config_of(teacher)) or 0) * _CHECKSUM_RANGE
    else:
        columns[TEACHER_VOCABULARY] = _code(tokens_of(tokenizer))
    if head_of(teacher) is None:
        columns[TEACHER_LABEL_NAMES] = _label_code(teacher)
    return columns


def tokens_of(tokenizer: PreTrainedTokenizerBase) -> list[str | None]:
    """The token of each id."""
    tokens = {index: token for token, index in tokenizer.get_vocab().items()}
    return [tokens.get(index) for index in range(max(tokens) + 1)]


def _code(names: list[Any]) -> int:
    return len(names) * _CHECKSUM_RANGE + zlib.crc32(json.dumps(names).encode())


def _label_code(model: nn.Module) -> int:
    names = [name.casefold() for name in _label_names(model)]
    return _code(names) if names else 0


class SavedTeacherCheck:
    """Compares what saved columns were made with to one student. A data loader's workers get a copy of it."""

    def __init__(self, student: nn.Module, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._tokenizer = tokenizer
        self._config = config_of(student)
        self._label_code = _label_code(student)
        self._accepted_vocabularies: set[int] = set()

    def __call__(self, columns: Mapping[str, Any], temperature: float) -> None:
        """Raise unless the columns, of an example or a batch, suit the student at this distillation temperature."""
        if not is_taught(columns) or IS_CHECKED in columns:
            return
        for saved in _distinct(columns.get(TEACHER_TEMPERATURE)) or {1.0}:
            if not math.isclose(saved, temperature, rel_tol=1e-6):
                raise ValueError(
                    f"the teacher was saved at the temperature {saved:g}, but distillation_temperature is "
                    f"{temperature:g}: make them equal. Columns without {TEACHER_TEMPERATURE} count as saved at 1, "
                    "so add that column if yours were saved at another"
                )
        for code in _distinct(columns.get(TEACHER_VOCABULARY)) - self._accepted_vocabularies:
            self._check_vocabulary(code)
            self._accepted_vocabularies.add(code)
        if self._label_code and _distinct(columns.get(TEACHER_LABEL_NAMES)) - {0, self._label_code}:
            raise ValueError(
                "the teacher was saved with other label names than the student's, or in another order: give the "
                "student the teacher's id2label, or pass the teacher itself as teacher="
            )

    def _check_vocabulary(self, code: int) -> None:
        size, checksum = divmod(int(code), _CHECKSUM_RANGE)
        tokenizer = tokenizer_beside(self._config) if self._tokenizer is None else self._tokenizer
        if not checksum or tokenizer is None:
            _check_sizes(self._config, size, "give the tokenizer to teach and to the trainer")
        elif _code(tokens_of(tokenizer)[:size]) != code:  # The student may have added tokens since.
            raise ValueError(
                f"the teacher was saved with another tokenizer than the student's, of {size} tokens: call teach again "
                f"with the student's as tokenizer=. If the ids do mean the same, remove the column {TEACHER_VOCABULARY}"
            )


def _distinct(column: Any) -> set[Any]:
    """The values in a column of any shape."""
    entries = as_list(column)
    if entries and isinstance(entries[0], list):
        return set().union(*map(_distinct, entries))
    return set(entries) - {None}
