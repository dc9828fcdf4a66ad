"""Whether a teacher's inputs and classes mean what its student's do. A teacher that differs would teach nonsense."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from xentw.transformers.models import head_of, pretrained_of, unwrapped
from xentw.transformers.teachers.adapters import has_adapters, peft_model_of
from xentw.transformers.teachers.ranks import is_unloaded

# Heads are padded by up to about a thousand classes. Without tokenizers, a larger difference is another vocabulary.
_MOST_PADDING = 1024
_TASKS = {
    "a causal language model": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "a masked language model": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "a classifier of sequences": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "a classifier of tokens": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}


@dataclass(frozen=True, kw_only=True)
class Match:
    """How the teacher's classes become the student's."""

    shares_classes: bool = False  # they are tokens, and whatever only one head has is padding
    class_order: list[int] | None = None  # the teacher's class for each of the student's, where they differ


def match_teacher(
    student: nn.Module,
    teacher: nn.Module,
    *,
    student_tokenizer: PreTrainedTokenizerBase | None = None,
    teacher_tokenizer: PreTrainedTokenizerBase | None = None,
) -> Match:
    """Raise unless the teacher fits. A tokenizer that is not given is looked for where its model came from."""
    if unwrapped(teacher) is unwrapped(student):
        _check_is_base(student, teacher)
        return Match()
    if is_unloaded(teacher):
        raise ValueError(
            "the teacher's weights are all zeros or were never read, as on all ranks but the first under FSDP's "
            "cpu_ram_efficient_loading: load the teacher while FSDP_CPU_RAM_EFFICIENT_LOADING is False"
        )
    student_model, teacher_model = pretrained_of(student), pretrained_of(teacher)
    if student_model is None or teacher_model is None:
        return Match()  # Nothing is known about them, and the loss compares their shapes.

    _check_task(student_model, teacher_model)
    if student_tokenizer is None:
        student_tokenizer = _tokenizer_beside(student_model)
    if teacher_tokenizer is None:
        teacher_tokenizer = _tokenizer_beside(teacher_model)
    if student_tokenizer is not None and teacher_tokenizer is not None:
        _check_tokenizers(student_tokenizer, teacher_tokenizer)
    else:
        _check_special_tokens(student_model, teacher_model, student_tokenizer)
        _check_sizes(student_model, teacher_model)
    if student_tokenizer is not None:
        _check_reads_every_token(teacher_model, student_tokenizer)
    if head_of(student_model) is not None:
        return Match(shares_classes=True)
    return Match(class_order=_class_order(student_model, teacher_model))


def _check_is_base(student: nn.Module, teacher: nn.Module) -> None:
    if not has_adapters(student):
        raise ValueError("the teacher is the student itself: to distil from its present weights, pass a deepcopy of it")
    if peft_model_of(teacher) not in (None, peft_model_of(student)):
        raise ValueError("the teacher and the student are adapters on one base: load a second base for the teacher")


def _task(model: PreTrainedModel) -> str | None:
    if model.config.is_encoder_decoder and head_of(model) is not None:
        return "a sequence-to-sequence model"
    class_names = [cls.__name__ for cls in type(model).__mro__]
    for task, mapping in _TASKS.items():
        if any(name in mapping.values() for name in class_names):
            return task
    return None


def _check_task(student: PreTrainedModel, teacher: PreTrainedModel) -> None:
    student_task, teacher_task = _task(student), _task(teacher)
    if student_task is not None and teacher_task is not None and student_task != teacher_task:
        raise ValueError(
            f"the student is {student_task}, but the teacher is {teacher_task}: they must be models for the same task"
        )


def _tokenizer_beside(model: PreTrainedModel) -> PreTrainedTokenizerBase | None:
    """The tokenizer in the folder or the hub's repository that the model was loaded from."""
    name = model.name_or_path
    try:
        # The name of a folder that is gone is not sent to the hub.
        if not name or not (Path(name).is_dir() or isinstance(try_to_load_from_cache(name, "config.json"), str)):
            return None
        # From a config alone, transformers would make up a tokenizer with no words in it.
        if not any(_has_file(name, file) for file in ("tokenizer.json", "tokenizer_config.json")):
            return None
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError):
        return None


def _has_file(name: str, file: str) -> bool:
    try:
        return cached_file(name, file) is not None
    except OSError:
        return False


def _check_tokenizers(student: PreTrainedTokenizerBase, teacher: PreTrainedTokenizerBase) -> None:
    """The teacher may have more tokens, and need not know the student's padding."""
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
            "tokenizer. If the teacher does read the student's ids, pass the student's tokenizer as teacher_tokenizer="
        )


def _special_ids(name: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None = None) -> set[int]:
    ids: set[int] = set()
    for holder in (model.config.get_text_config(), getattr(model, "generation_config", None), tokenizer):
        value = getattr(holder, name, None)
        if isinstance(value, int):
            ids.add(value)
        elif value is not None:
            ids.update(value)
    return ids


def _check_special_tokens(
    student: PreTrainedModel, teacher: PreTrainedModel, student_tokenizer: PreTrainedTokenizerBase | None
) -> None:
    """They decide only in the absence of tokenizers: a chat model has another end token than its base."""
    for name in ("eos_token_id", "bos_token_id"):
        student_ids = _special_ids(name, student, student_tokenizer)
        teacher_ids = _special_ids(name, teacher)
        if student_ids and teacher_ids and student_ids.isdisjoint(teacher_ids):
            raise ValueError(
                f"the student's {name} is {sorted(student_ids)}, but the teacher's is {sorted(teacher_ids)}, so they "
                "seem to have different tokenizers. If their ids do mean the same, give the trainer both tokenizers, "
                f"as processing_class= and teacher_tokenizer=, or set teacher.config.{name} to the student's"
            )


def _vocabulary_size(model: PreTrainedModel) -> int | None:
    return getattr(model.config.get_text_config(), "vocab_size", None)


def _check_sizes(student: PreTrainedModel, teacher: PreTrainedModel) -> None:
    student_size, teacher_size = _vocabulary_size(student), _vocabulary_size(teacher)
    if student_size is not None and teacher_size is not None and abs(student_size - teacher_size) > _MOST_PADDING:
        raise ValueError(
            f"the student has {student_size} tokens and the teacher {teacher_size}, so they seem to have different "
            "tokenizers. If the difference is padding, give the trainer both tokenizers, as processing_class= and "
            "teacher_tokenizer=, or save each beside its model"
        )


def _check_reads_every_token(teacher: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """A few models, such as Gemma 3, are released with a token that they have no embedding for, and never meet."""
    size = _vocabulary_size(teacher)
    ordinary = set(tokenizer.get_vocab().values()) - set(tokenizer.added_tokens_decoder)
    needed = max([*ordinary, tokenizer.pad_token_id or 0])
    if size is not None and needed >= size:
        raise ValueError(
            f"the student's tokenizer has the id {needed}, but the teacher has only {size} tokens. If you have added "
            "it, call teacher.resize_token_embeddings(len(tokenizer))"
        )


def _label_names(model: PreTrainedModel) -> list[str]:
    return [str(name) for _index, name in sorted(model.config.id2label.items())]


def _are_placeholders(names: list[str]) -> bool:
    return names == [f"LABEL_{index}" for index in range(len(names))]


def _class_order(student: PreTrainedModel, teacher: PreTrainedModel) -> list[int] | None:
    student_names, teacher_names = _label_names(student), _label_names(teacher)
    if len(student_names) != len(teacher_names):
        raise ValueError(
            f"the student has {len(student_names)} labels and the teacher {len(teacher_names)}: they need the same ones"
        )
    if student_names == teacher_names or _are_placeholders(student_names) or _are_placeholders(teacher_names):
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
