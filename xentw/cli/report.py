"""`xentw report`: rank the jobs of a sweep in the terminal, and write a page with their curves."""

from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path

from xentw.sweeps import page, summary
from xentw.sweeps.ranking import rank
from xentw.sweeps.runs import read_runs
from xentw.sweeps.terminal import aligned, printable


def main(argv: list[str]) -> int:
    parser = ArgumentParser(
        "xentw report",
        description="Rank a sweep's jobs, and write a page with their curves.",
        epilog="A job whose config is damaged, uses YAML aliases or is over 1 MB is listed as unreadable.",
    )
    parser.add_argument("folder", metavar="DIR", type=Path, help="holds Hydra jobs at any depth, as multirun does")
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        help="the page, which replaces no file but an earlier report (default: DIR/report.html)",
    )
    parser.add_argument("--metric", help="validation key to rank by (default: the objective, or nll_loss for loss)")
    parser.add_argument("--maximize", action=BooleanOptionalAction, help="higher is better (default: by the metric)")
    options = parser.parse_args(argv)

    ranking = rank(read_runs(options.folder), options.metric, options.maximize)
    print(*aligned(summary.table(ranking)), sep="\n", end="\n\n")
    for sentence in [*summary.remarks(ranking), summary.verdict(ranking)]:
        print(printable(sentence))

    output = options.output or options.folder / "report.html"
    page.write(output, f"Sweep report: {options.folder}", ranking)
    print(printable(f"Wrote {output}"))
    return 0
