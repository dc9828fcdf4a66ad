"""Choose the subcommand, and turn a user's mistakes into one line each."""

import argparse
import os
import sys
from importlib import import_module
from importlib.metadata import version

from xentw.sweeps.terminal import printable

COMMANDS = {
    "demo": "preprocess, train with class weights, translate and score, in a few minutes",
    "weights": "write an editable class-weights file from the counts of the training targets",
    "teach": "save a teacher's likeliest classes once, so that distilling from it needs no teacher",
    "sweep": "train a grid or a search of settings with Hydra, and carry on past jobs that fail",
    "report": "rank the runs of a sweep, and write an HTML page with their curves",
    "to-stock": "write a copy of a checkpoint that fairseq validates and resumes without xentw",
    "doctor": "list versions, backends and active repairs",
}
EXTRA_OF_PACKAGE = dict.fromkeys(("fairseq", "fairseq_cli", "hydra", "omegaconf", "sacrebleu", "yaml"), "fairseq")
EXTRA_OF_PACKAGE |= {"hydra_plugins": "sweep", "optuna": "sweep", "matplotlib": "plot", "torch_xla": "xla"}


def install_command(extra: str) -> str:
    """The command that adds an extra. pip and the newest uv refuse official fairseq, which Python 3.10 and TPUs get."""
    has_official_fairseq = extra == "xla" or (sys.version_info < (3, 11) and extra in ("fairseq", "sweep"))
    installer = "pip install uv==0.13.17 && uv pip" if has_official_fairseq else "pip"
    return f"{installer} install 'xentw[{extra}]'"


def _build_parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="xentw",
        usage="xentw [-h] [--version] COMMAND [ARGUMENT ...]",
        description=f"Label-smoothed cross entropy with class weights.\n\ncommands:\n{listing}",
        epilog="`xentw COMMAND --help` lists a command's arguments.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"xentw {version('xentw')}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    command = _build_parser().parse_args(argv[:1] or ["--help"]).command
    try:
        # Imported late, so that one command never needs another's optional packages.
        status = import_module(f"xentw.cli.{command.replace('-', '_')}").main(argv[1:])
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python flushes once more at exit, which must go nowhere.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13  # as if ended by SIGPIPE
    except ModuleNotFoundError as error:
        package, _, _ = (error.name or "").partition(".")
        if package not in EXTRA_OF_PACKAGE:
            raise
        message = f"{error.name} is not installed; run: {install_command(EXTRA_OF_PACKAGE[package])}"
    except (ValueError, OSError) as error:
        message = str(error)
    except KeyboardInterrupt:
        return 130
    # A message may quote a log or a file.
    shown = "\n".join(printable(line) for line in message.split("\n"))
    print(f"xentw {command}: error: {shown}", file=sys.stderr)
    return 1
