"""Declaring a config field, which is a command-line flag and a Hydra key.

Checkpoints record the fields, so none may be renamed or removed. Choices are checked strings, because fairseq's
`ChoiceEnum` does not pickle into spawned ranks. Optional fields are spelled `Optional`, the only form that fairseq's
argument parser and the older OmegaConf understand.
"""

from dataclasses import field
from typing import Any


def flag(default: Any, help: str, choices: Any = ()) -> Any:
    return field(default=default, metadata={"help": f"{help}: {', '.join(choices)}" if choices else help})
