"""`xentw to-stock`: a copy of a checkpoint that needs no xentw."""

import argparse
from pathlib import Path

import xentw.plugin  # noqa: F401  (also when the start-up hook is off)
from xentw.checkpoints.stock import convert_file


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="xentw to-stock", description="Copy a checkpoint, for fairseq without xentw.")
    parser.add_argument("source", metavar="IN", type=Path, help="a checkpoint of an xentw criterion; left as it is")
    parser.add_argument("destination", metavar="OUT", type=Path, help="a file that does not exist yet")
    args = parser.parse_args(argv)
    print(f"wrote {args.destination}", *convert_file(args.source, args.destination), sep="\n  ")
    return 0
