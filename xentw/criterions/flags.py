"""Declaring a config field, which is a command-line flag and a Hydra key.

Checkpoints record the fields, so renaming or removing one needs an upgrade in `xentw.checkpoints`. Choices are checked
strings, because fairseq's `ChoiceEnum` does not pickle into spawned ranks. Optional fields are spelled `Optional`, the
only form that fairseq's argument parser and the older OmegaConf understand.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

from fairseq.dataclass import FairseqDataclass

import xentw
from xentw.checks import check_choice

_Value = TypeVar("_Value")
_YAML_BOOLEANS = {"True": "on", "False": "off"}  # what a config file's bare `on` and `off` turn into


def flag(default: _Value, help: str, choices: Sequence[str] = (), *, option: str | None = None) -> _Value:
    """A field of a criterion's config: `length_weight` becomes `--length-weight`, and `criterion.length_weight`.

    Args:
        default: The value when the flag is not given. Declare the field as `Optional[...]` if that is None.
        help: What `--help` says. Write a percent sign as `%%`.
        choices: The strings that the flag accepts. The criterion refuses any other when it is built.
        option: The option of `xentw.CrossEntropyLoss` that gets the value, and checks it.

    Example:
        >>> from dataclasses import dataclass
        >>> from xentw.criterions import LabelSmoothedXentWConfig, flag
        >>> @dataclass
        ... class Config(LabelSmoothedXentWConfig):
        ...     entropy_weight: float = flag(0.1, "weight of the bonus for entropy")
        >>> Config().entropy_weight
        0.1
    """
    text = f"{help} (one of {', '.join(choices)})" if choices else help
    return dataclasses.field(default=default, metadata={"help": text, "allowed": tuple(choices), "option": option})


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def chosen(value: object) -> str:
    """The word that the user wrote for a flag with choices."""
    return _YAML_BOOLEANS.get(str(value), str(value))


def changed_flags(config_class: type[FairseqDataclass], cfg: object, names: Sequence[str] | None = None) -> list[str]:
    """The flags of `config_class`, or of those of its fields with these `names`, that do not have their default."""
    fields = [field for field in dataclasses.fields(config_class) if is_flag(field)]
    fields = [field for field in fields if names is None or field.name in names]
    return [flag_name(field.name) for field in fields if getattr(cfg, field.name) != field.default]


def is_flag(field: dataclasses.Field[Any]) -> bool:
    """Whether `flag` made the field."""
    return "allowed" in field.metadata


def check_choices(config_class: type[FairseqDataclass], cfg: FairseqDataclass) -> None:
    for field in dataclasses.fields(config_class):
        choices = field.metadata.get("allowed")
        value = getattr(cfg, field.name, None)
        if choices and value is not None and value not in choices:
            check_choice(flag_name(field.name), chosen(value), choices)


def loss_options(config_class: type[FairseqDataclass], cfg: FairseqDataclass) -> dict[str, Any]:
    """The keywords of `xentw.CrossEntropyLoss` that `cfg` sets. A bad value raises under its flag's name."""
    options = {}
    for field in dataclasses.fields(config_class):
        option = field.metadata.get("option")
        value = getattr(cfg, field.name, None) if option else None
        if option is None or value is None:
            continue
        try:
            xentw.CrossEntropyLoss(**{option: value})
        except ValueError as error:
            complaint = str(error).removeprefix(f"{option} ")
            raise ValueError(f"{flag_name(field.name)} {complaint}") from None
        options[option] = value
    return options
