"""Refuse a checkpoint whose options would run code.

`weights_only` keeps code out of the pickle, but fairseq passes some options to `eval` when it builds a model or a task.
"""

import ast
import operator
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

from omegaconf import OmegaConf

# An option counts if its name ends in one of these, since a nested config adds `encoder_` or `decoder_` in front.
EVALUATED = (
    "adaptive_input_cutoff",
    "adaptive_softmax_cutoff",
    "character_filters",
    "conv_aggregator_layers",
    "conv_feature_layers",
    "decoder_attention",
    "decoder_layers",
    "downsample",
    "encoder_attention",
    "encoder_layers",
    "feature_encoder_spec",
    "gated_attention",
    "left_pad_source",
    "left_pad_target",
    "pipeline_balance",
    "pipeline_decoder_balance",
    "pipeline_decoder_devices",
    "pipeline_devices",
    "pipeline_encoder_balance",
    "pipeline_encoder_devices",
    "project_input",
    "self_attention",
    "xformers_att_config",
)
_EVALUATED_BY_WHOLE_NAME = ("pretrained",)

_RESOLVER = re.compile(r"\$\{[^}]*:")  # OmegaConf calls a function for ${name:arguments}
_MOST_CHARACTERS = 10_000
_MOST_ITEMS = 100_000
_LARGEST_NUMBER = 2**64
_LARGEST_EXPONENT = 64
_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], object]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}


def check_options(options: object, name: str = "") -> None:
    """Raise ValueError if fairseq would run anything in `options`, a checkpoint's `cfg` or `args`, but arithmetic.

    Args:
        options: a config, at any depth of dictionaries, lists and namespaces.
        name: the key under which `options` was found.

    >>> check_options({"model": {"decoder_layers": "[(512, 3)] * 2 ** 2"}})
    >>> check_options({"model": {"decoder_layers": "print(1)"}})
    Traceback (most recent call last):
    ValueError: its option decoder_layers is 'print(1)', which fairseq would run as Python. Only literals and ...
    """
    if OmegaConf.is_config(options):
        options = OmegaConf.to_container(options, resolve=False, enum_to_str=True)
    if isinstance(options, Namespace):
        options = vars(options)

    if isinstance(options, Mapping):
        for key, value in options.items():
            check_options(value, str(key))
    elif isinstance(options, list | tuple):
        for item in options:
            check_options(item, name)
    elif _would_run(name, options):
        raise ValueError(
            f"its option {name} is {options!r:.200}, which fairseq would run as Python. Only literals and arithmetic "
            "are accepted: if you trust it, save the checkpoint again with the value in its place"
        )


def _would_run(name: str, value: object) -> bool:
    if isinstance(value, str) and _RESOLVER.search(value):
        return True
    if not (name.endswith(EVALUATED) or name in _EVALUATED_BY_WHOLE_NAME):
        return False
    if isinstance(value, str):
        return not _is_arithmetic(value.strip())
    return not isinstance(value, int | float | None)  # `eval` takes bytes and arrays too


def _is_arithmetic(text: str) -> bool:
    if not text:
        return True
    if len(text) > _MOST_CHARACTERS or "${" in text:  # OmegaConf would paste another option into a quoted string
        return False
    try:
        _value(ast.parse(text, mode="eval").body)
    except (ArithmeticError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return False
    return True


def _value(node: ast.expr) -> object:
    """Compute `node`, so that `9 ** 9 ** 9` is refused before anything waits for it."""
    match node:
        case ast.List(elts=items):
            return [_value(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_value(item) for item in items)
        case ast.Dict(keys=keys, values=values):
            return {ast.literal_eval(key or ""): _value(value) for key, value in zip(keys, values, strict=True)}
        case ast.BinOp(left=left, op=operation, right=right) if type(operation) in _OPERATORS:
            return _combine(_value(left), operation, _value(right))
        case _:
            return ast.literal_eval(node)


def _combine(left: object, operation: ast.operator, right: object) -> object:
    for operand in (left, right):
        if not isinstance(operand, int | float | list | tuple):
            raise TypeError("arithmetic is for numbers and lists")
    if _size(left) > _LARGEST_NUMBER or _size(right) > _LARGEST_NUMBER:
        raise OverflowError
    if isinstance(operation, ast.Pow) and _size(right) > _LARGEST_EXPONENT:
        raise OverflowError
    has_a_list = isinstance(left, list | tuple) or isinstance(right, list | tuple)
    if isinstance(operation, ast.Mult) and has_a_list and _size(left) * _size(right) > _MOST_ITEMS:
        raise OverflowError
    return _OPERATORS[type(operation)](left, right)


def _size(operand: object) -> float:
    if isinstance(operand, list | tuple):
        return len(operand)
    assert isinstance(operand, int | float)
    return abs(operand)
