"""Truncating and packing xentw's columns with the labels. TRL would leave them whole, or drop them."""

import copy
from functools import partial
from typing import Any

import trl
from datasets import Dataset

from xentw._compat.transformers_trl import Examples, Preparation
from xentw.transformers.batches import COLUMNS, POSITION_WEIGHT
from xentw.transformers.collating import Example, label_weights_of


def prepare_with_columns(examples: Examples, args: trl.SFTConfig, packing: bool, prepare: Preparation) -> Examples:
    """What TRL's `prepare` makes, with each of xentw's columns holding one entry for each label."""
    first: Example = next(iter(examples), {})
    columns = [name for name in COLUMNS if name in first]
    if not columns:
        return prepare(examples, args, packing)
    if packing and args.max_length is None:
        raise ValueError("packing needs max_length")

    only_tokenise = copy.copy(args)
    only_tokenise.max_length = None
    only_tokenise.shuffle_dataset = False
    examples = prepare(examples, only_tokenise, False)
    map_options = {"num_proc": args.dataset_num_proc} if isinstance(examples, Dataset) else {}
    kept = slice(None) if packing else _truncation(args)
    with args.main_process_first(local=True):  # The other ranks then find the result in the cache.
        by_label = partial(_by_label, columns=columns, kept=kept)
        examples = examples.map(by_label, remove_columns=columns, **map_options)
        if packing:
            return _packed(examples.select_columns(["input_ids", "labels", *columns]), args, map_options)
    return prepare(examples, args, False)


def _truncation(args: trl.SFTConfig) -> slice:
    if args.max_length is not None and args.truncation_mode == "keep_end":
        return slice(-args.max_length, None)
    return slice(args.max_length)


def _by_label(example: Example, *, columns: list[str], kept: slice) -> dict[str, list[Any]]:
    label_count = len(example["labels"])
    result = {}
    for name in columns:
        entries = label_weights_of(example).tolist() if name == POSITION_WEIGHT else example[name]
        if entries is None or len(entries) != label_count:
            found = "none" if entries is None else len(entries)
            raise ValueError(f"an example has {label_count} labels, so {name} needs as many lists, but it has {found}")
        result[name] = entries[kept]
    return result


def _packed(examples: Examples, args: trl.SFTConfig, map_options: dict[str, int | None]) -> Examples:
    """The same rows as TRL's, which shuffles both before and after."""
    if args.shuffle_dataset:
        examples = examples.shuffle(seed=args.seed)
    examples = trl.pack_dataset(examples, args.max_length, args.packing_strategy, map_options)
    if args.shuffle_dataset:
        examples = examples.shuffle(seed=args.seed)
    return examples
