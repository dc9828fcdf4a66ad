"""`xentw report`: rank the jobs of a sweep in the terminal, and write a page with their curves."""

from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path

from xentw.sweeps import page
from xentw.sweeps.ranking import Ranking
from xentw.sweeps.runs import read_runs


def _printable(text: str) -> str:
    """Settings and logs must not steer the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def main(argv: list[str]) -> int:
    parser = ArgumentParser("xentw report", description="Rank a sweep's jobs, and write a page with their curves.")
    parser.add_argument("folder", metavar="DIR", type=Path, help="holds Hydra jobs at any depth, as multirun does")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="the page (default: DIR/report.html)")
    parser.add_argument("--metric", help="validation key to rank by (default: the objective, or nll_loss for loss)")
    parser.add_argument("--maximize", action=BooleanOptionalAction, help="higher is better (default: by the metric)")
    options = parser.parse_args(argv)

    ranking = Ranking(read_runs(options.folder), options.metric, options.maximize)
    rows = [[_printable(cell) for cell in row] for row in ranking.table()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    print(*table, "", *map(_printable, [*ranking.remarks(), ranking.verdict()]), sep="\n")

    output, signature = options.output or options.folder / "report.html", page.SIGNATURE.encode()
    if output.exists():
        with output.open("rb") as existing:
            if existing.read(len(signature)) not in (signature, b""):
                raise FileExistsError(f"{output} exists and is not an xentw report; name another file with --output")
    output.write_bytes(page.render(f"Sweep report: {options.folder}", ranking).encode(errors="backslashreplace"))
    print(_printable(f"Wrote {output}"))
    return 0
