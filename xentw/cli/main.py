"""Choose the subcommand, and turn a user's mistakes into one line each."""

import argparse
import sys
from importlib import import_module
from importlib.metadata import version

COMMANDS = {
    "demo": "preprocess, train with class weights, translate and score, in about two minutes",
    "weights": "write an editable class-weights file from the counts of the training targets",
    "sweep": "fairseq-hydra-train, with each job's best validation score returned to Hydra's sweeper",
    "report": "rank the runs of a sweep, and write an HTML page with their curves",
    "doctor": "list versions, backends and active repairs",
}
EXTRA_OF_PACKAGE = {
    "fairseq": "fairseq",
    "fairseq_cli": "fairseq",
    "hydra": "fairseq",
    "omegaconf": "fairseq",
    "sacrebleu": "fairseq",
    "yaml": "fairseq",
    "hydra_plugins": "sweep",
    "optuna": "sweep",
    "matplotlib": "plot",
    "torch_xla": "xla",
}


def _build_parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:9}{summary}" for name, summary in COMMANDS.items())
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
        return import_module(f"xentw.cli.{command}").main(argv[1:])
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in EXTRA_OF_PACKAGE:
            raise
        message = f"{error.name} is not installed; run: pip install 'xentw[{EXTRA_OF_PACKAGE[package]}]'"
    except (ValueError, OSError) as error:
        message = str(error)
    except KeyboardInterrupt:
        return 130
    print(f"xentw {command}: error: {message}", file=sys.stderr)
    return 1
