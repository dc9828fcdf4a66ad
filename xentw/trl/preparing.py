"""Truncating and packing xentw's columns with the labels. TRL would leave them whole, or drop them."""

import copy
from functools import partial
from typing import Any

import trl
from datasets import Dataset

from xentw._compat.trl import Examples, Preparation
from xentw.transformers.batches import (
    COLUMNS,
    POSITION_WEIGHT,
    TEACHER_CLASSES,
    TEACHER_INPUT_IDS,
    TEACHER_LOG_PROBS,
    TEACHER_TEMPERATURE,
)
from xentw.transformers.collating import Example, as_list, label_weights_of


def prepare_with_columns(examples: Examples, args: trl.SFTConfig, packing: bool, prepare: Preparation) -> Examples:
    """What TRL's `prepare` makes, with each of xentw's columns cut and packed as the labels are."""
    first: Example = next(iter(examples), {})
    columns = [name for name in COLUMNS if name in first]
    if not columns:
        return prepare(examples, args, packing)
    if packing and args.max_length is None:
        raise ValueError("packing needs max_length")
    if TEACHER_INPUT_IDS in first and any(name in first for name in ("messages", "prompt", args.dataset_text_field)):
        # `teach` tokenised the text. TRL does so again, or it would skip its masks, templates and formatting.
        examples = examples.remove_columns("input_ids")

    only_tokenise = copy.copy(args)
    only_tokenise.max_length = None
    only_tokenise.shuffle_dataset = False
    examples = prepare(examples, only_tokenise, False)
    map_options = {"num_proc": args.dataset_num_proc} if isinstance(examples, Dataset) else {}
    kept = slice(None) if packing else _truncation(args)
    with args.main_process_first(local=True):  # The other ranks then find the result in the cache.
        by_label = partial(_by_label, columns=columns, kept=kept, packing=packing)
        replaced = [name for name in (*columns, TEACHER_INPUT_IDS) if name in first]
        examples = examples.map(by_label, remove_columns=replaced, **map_options)
        if packing:
            return _packed(examples.select_columns(["input_ids", "labels", *columns]), args, map_options)
    return prepare(examples, args, False)


def _truncation(args: trl.SFTConfig) -> slice:
    if args.max_length is not None and args.truncation_mode == "keep_end":
        return slice(-args.max_length, None)
    return slice(args.max_length)


def _by_label(example: Example, *, columns: list[str], kept: slice, packing: bool) -> dict[str, Any]:
    """The example's columns, cut as its labels will be. To be packed, each needs an entry for each label."""
    if as_list(example.get(TEACHER_INPUT_IDS)) not in ([], as_list(example["input_ids"])):
        raise ValueError(
            "the teacher read other tokens than the trainer makes of an example, as with another chat template: give "
            "teach the trainer's tokenizer, or give it the train_dataset of a trainer without packing"
        )
    count = len(example["labels"])
    result = {}
    for name in columns:
        value: Any = example.get(name)
        is_one_value = value is None or isinstance(value, (int, float)) or getattr(value, "ndim", None) == 0
        if is_one_value and name in (TEACHER_CLASSES, TEACHER_LOG_PROBS):
            raise ValueError(f"a saved teacher needs both {TEACHER_CLASSES} and {TEACHER_LOG_PROBS} in every example")
        if is_one_value and not packing:
            result[name] = value
        elif name == POSITION_WEIGHT:
            result[name] = label_weights_of(example).tolist()[kept]
        elif is_one_value:
            result[name] = [1.0 if value is None and name == TEACHER_TEMPERATURE else value] * count
        elif len(value) == count:
            result[name] = value[kept]
        else:
            raise ValueError(f"an example has {count} labels, so {name} needs as many lists, but it has {len(value)}")
    return result


def _packed(examples: Examples, args: trl.SFTConfig, map_options: dict[str, int | None]) -> Examples:
    """The same rows as TRL's, which shuffles both before and after."""
    if args.shuffle_dataset:
        examples = examples.shuffle(seed=args.seed)
    examples = trl.pack_dataset(examples, args.max_length, args.packing_strategy, map_options)
    if args.shuffle_dataset:
        examples = examples.shuffle(seed=args.seed)
    return examples
