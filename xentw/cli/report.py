"""`xentw report`: rank the jobs of a sweep in the terminal, and write a page with their curves."""

import argparse
from pathlib import Path

from xentw.cli import page
from xentw.cli.ranking import Ranking, rank
from xentw.cli.runs import read_runs


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="xentw report", description="Rank the jobs of a sweep, and write one HTML page with their curves."
    )
    parser.add_argument(
        "folder", metavar="DIR", type=Path, help="a folder with Hydra jobs at any depth, such as multirun"
    )
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="the page (default: DIR/report.html)")
    parser.add_argument(
        "--metric", help="validation key to rank by (default: the runs' objective, or nll_loss for loss)"
    )
    parser.add_argument(
        "--maximize",
        action=argparse.BooleanOptionalAction,
        help="whether higher is better (default: as the runs had it; otherwise for accuracy and bleu)",
    )
    return parser


def _printable(text: str) -> str:
    """Settings and logs must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _terminal_lines(ranking: Ranking) -> list[str]:
    rows = [[_printable(cell) for cell in row] for row in ranking.table()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    return [*table, "", *map(_printable, [*ranking.causes(), *ranking.cautions(), ranking.verdict()])]


def _write_page(path: Path, html: str) -> None:
    signature = page.SIGNATURE.encode()
    if path.exists():
        with path.open("rb") as existing:
            if existing.read(len(signature)) not in (signature, b""):
                raise FileExistsError(f"{path} exists and is not an xentw report; name another file with --output")
    path.write_bytes(html.encode(errors="backslashreplace"))


def main(argv: list[str]) -> int:
    options = _build_parser().parse_args(argv)
    ranking = rank(read_runs(options.folder), options.metric, options.maximize)
    print("\n".join(_terminal_lines(ranking)))
    output = options.output or options.folder / "report.html"
    _write_page(output, page.render(f"Sweep report: {options.folder}", ranking))
    print(_printable(f"Wrote {output}"))
    return 0
