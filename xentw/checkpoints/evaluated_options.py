"""Refuse a checkpoint whose options would run code.

`weights_only` keeps code out of the pickle, but fairseq passes some options to `eval` when it builds from a config.
"""

import ast
import re
from argparse import Namespace
from collections.abc import Mapping

from omegaconf import OmegaConf

# An option counts if its name ends in one of these, since a nested config adds `encoder_` or `decoder_` in front.
_EVALUATED = tuple(
    """
    adaptive_input_cutoff adaptive_softmax_cutoff character_filters xformers_att_config
    encoder_layers decoder_layers encoder_attention decoder_attention
    self_attention gated_attention downsample project_input pretrained
    conv_feature_layers conv_aggregator_layers feature_encoder_spec wer_args
    pipeline_balance pipeline_encoder_balance pipeline_decoder_balance
    pipeline_devices pipeline_encoder_devices pipeline_decoder_devices
    adam_betas adamax_betas lamb_betas adafactor_eps
    left_pad_source left_pad_target model_overrides
    """.split()
)
_RESOLVER = re.compile(r"\$\{[^}]*:")  # OmegaConf calls a function for ${name:arguments}
_LITERALS = (ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Dict, ast.Load)
_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)
_MOST_CHARACTERS = 10_000
_LARGEST_EXPONENT = 64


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
    if not name.endswith(_EVALUATED):
        return False
    if not isinstance(value, str):
        return not isinstance(value, int | float | None)  # `eval` takes bytes and arrays too
    if len(value) > _MOST_CHARACTERS or "${" in value:  # OmegaConf would paste in another option
        return True
    try:
        tree = ast.parse(value.lstrip(" \t"), mode="eval")  # as `eval` reads it
    except (SyntaxError, ValueError):
        return False
    except (MemoryError, RecursionError):
        return True
    return not all(map(_is_harmless, ast.walk(tree)))


def _is_harmless(node: ast.AST) -> bool:
    """Allow literals and arithmetic, and words: another model may have `pretrained="models/bert-base.pt"`."""
    match node:
        case ast.BinOp(op=ast.Pow(), left=ast.Constant(), right=ast.Constant(value=int(exponent))):
            return exponent <= _LARGEST_EXPONENT
        case ast.BinOp(op=ast.Pow()):  # 9 ** 9 ** 9 would never end
            return False
        case ast.Name(id=word) | ast.Attribute(attr=word):
            return not word.startswith("_")
        case _:
            return isinstance(node, _LITERALS + _ARITHMETIC)
