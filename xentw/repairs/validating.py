"""Repairs of `fairseq-validate`."""

import argparse
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from xentw.repairs.patching import Call, Patches, around, repair, step

if TYPE_CHECKING:
    from omegaconf import DictConfig


@repair("fairseq.options")
def validate_task(options: ModuleType) -> Patches:
    """Let `fairseq-validate` take the task and the criterion from the checkpoint, and accept their flags.

    It runs the checkpoint's task in any case, but fails to parse its command line unless `--task` repeats the name.
    """

    def mark(call: Call) -> argparse.ArgumentParser:
        parser = call()
        parser.xentw_is_for_validation = True
        return parser

    def with_saved_choices(
        call: Call,
        parser: argparse.ArgumentParser,
        input_args: list[str] | None,
        modify_parser: Callable[[argparse.ArgumentParser], None] | None,
    ) -> object:
        if not hasattr(parser, "xentw_is_for_validation"):
            return call()

        def adapt(parser: argparse.ArgumentParser) -> None:
            _default_to_the_checkpoint(parser, input_args)
            if modify_parser is not None:
                modify_parser(parser)

        return call(modify_parser=adapt)

    yield around(options, "get_validation_parser", mark)
    yield around(options, "parse_args_and_arch", with_saved_choices)


def _default_to_the_checkpoint(parser: argparse.ArgumentParser, words: list[str] | None) -> None:
    """Default to the checkpoint's task and criterion. fairseq calls this before and after it adds their flags."""
    from fairseq.checkpoint_utils import get_maybe_sharded_checkpoint_filename

    for action in parser._actions:
        if action.option_strings:
            action.required = False  # The checkpoint has a value for each.

    preview = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--task", "--criterion", "--path"):
        preview.add_argument(flag)
    preview.add_argument("--checkpoint-suffix", default="")
    preview.add_argument("-h", "--help", action="store_true")
    given, _ = preview.parse_known_args(words)
    if given.help or (given.task and given.criterion):
        return
    problem = "name the checkpoint with --path"
    if given.path is not None:
        checkpoint = Path(get_maybe_sharded_checkpoint_filename(given.path, given.checkpoint_suffix, 0, 1))
        problem = f"there is no checkpoint {checkpoint}"
        if checkpoint.is_file():
            parser.set_defaults(**_saved_choices(checkpoint.resolve(), checkpoint.stat().st_mtime_ns))
            problem = f"the task of {checkpoint} is unknown here: give the --user-dir that it was trained with"
    if given.task is None and parser.get_default("task") is None:
        parser.error(problem)


@functools.lru_cache(maxsize=1)
def _saved_choices(checkpoint: Path, modified: int) -> dict[str, str]:
    """The names of a checkpoint's task and criterion, where fairseq knows them. Cached: a command asks four times."""
    from fairseq import checkpoint_utils
    from fairseq.criterions import CRITERION_REGISTRY
    from fairseq.tasks import TASK_REGISTRY

    cfg = checkpoint_utils.load_checkpoint_to_cpu(str(checkpoint))["cfg"]
    choices = {}
    for choice, registry in (("task", TASK_REGISTRY), ("criterion", CRITERION_REGISTRY)):
        part = cfg.get(choice)
        # What has no dataclass is saved as the whole command line, with its name under its flag.
        name = getattr(part, choice if isinstance(part, argparse.Namespace) else "_name", "")
        if name in registry:
            choices[choice] = name
    return choices


@step
def validate_criterion(cfg: "DictConfig", overrides: Mapping[str, object] | None) -> None:
    """Let `fairseq-validate` score with the criterion that `--criterion` names, and with all its flags.

    fairseq changes only the values that a checkpoint already has, and keeps its criterion, without a word. Here each
    option comes from the command line, or else from the saved criterion, or else from its default. This follows the
    building of the model, since the saved criterion may decide which heads that has.
    """
    from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY
    from fairseq.dataclass.utils import omegaconf_no_object_check
    from omegaconf import DictConfig, OmegaConf, open_dict

    # A Namespace has taken every override already, the criterion's name too.
    if not (overrides and isinstance(cfg, DictConfig) and isinstance(cfg.get("criterion"), DictConfig)):
        return
    saved = OmegaConf.to_container(cfg.criterion, enum_to_str=True)
    saved_name = saved.get("_name")
    name = overrides.get("criterion")
    if not isinstance(name, str):  # A dictionary holds options, which fairseq has set.
        name = saved_name
    dataclass = CRITERION_DATACLASS_REGISTRY.get(name)

    if name == saved_name:
        # An option may be newer than the checkpoint.
        known = dataclass.__dataclass_fields__ if dataclass else ()
        with open_dict(cfg.criterion):
            for key in known:
                if key in overrides and key not in saved:
                    cfg.criterion[key] = overrides[key]
        return

    if name not in CRITERION_REGISTRY:
        raise ValueError(f"there is no criterion {name!r}; choose from {', '.join(sorted(CRITERION_REGISTRY))}")
    validate_criterion.announce(f"scoring with the criterion {name}, in place of the checkpoint's {saved_name}")
    chosen = {**saved, **overrides, "_name": name}
    with open_dict(cfg), omegaconf_no_object_check():
        if dataclass:
            defaults = OmegaConf.to_container(OmegaConf.structured(dataclass), enum_to_str=True)
            cfg.criterion = {key: chosen.get(key, default) for key, default in defaults.items()}
        else:
            optimization = OmegaConf.to_container(cfg.optimization, resolve=True)
            cfg.criterion = argparse.Namespace(**{**_flag_defaults(CRITERION_REGISTRY[name]), **optimization, **chosen})


def _flag_defaults(criterion: type) -> dict[str, object]:
    parser = argparse.ArgumentParser()
    criterion.add_args(parser)  # type: ignore[attr-defined]
    return {action.dest: action.default for action in parser._actions if action.default is not argparse.SUPPRESS}
