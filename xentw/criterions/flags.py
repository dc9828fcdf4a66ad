"""Declaring a config field, which is a command-line flag and a Hydra key.

Checkpoints record the fields, so none may be renamed or removed. Choices are checked strings, because fairseq's
`ChoiceEnum` does not pickle into spawned ranks. Optional fields are spelled `Optional`, the only form that fairseq's
argument parser and the older OmegaConf understand.
"""

import dataclasses
from typing import Any

import xentw


def flag(default: Any, help: str, choices: Any = (), *, option: str | None = None) -> Any:
    """With `option`, the value goes to that option of `xentw.CrossEntropyLoss`, which also checks it."""
    text = f"{help}: {', '.join(choices)}" if choices else help
    return dataclasses.field(default=default, metadata={"help": text, "option": option})


def loss_options(config_class: Any, cfg: Any) -> dict[str, Any]:
    """The options of the loss that `cfg` sets. A bad one raises under its flag's name."""
    options = {}
    for field in dataclasses.fields(config_class):
        option = field.metadata.get("option")
        if option is not None and (value := getattr(cfg, field.name)) is not None:
            try:
                xentw.CrossEntropyLoss(**{option: value})
            except ValueError as error:
                raise ValueError(f"--{field.name.replace('_', '-')} {str(error).removeprefix(f'{option} ')}") from None
            options[option] = value
    return options
