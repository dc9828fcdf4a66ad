"""`xentw weights`: count the training targets, and write a class weights file to edit."""

import argparse
import logging
from pathlib import Path

from xentw.sweeps import chart
from xentw.weights import SCHEMES, class_weights
from xentw.weights.class_file import class_file_bytes
from xentw.weights.classes import check_scheme
from xentw.weights.summary import summarise


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="xentw weights",
        description="Count the training targets, and write a file for --class-weights.",
        epilog="Add training's --task and that task's flags, to count its tags, sampling and limits on length too.",
    )
    parser.add_argument("data", metavar="DATA", help="training's data folder, or several joined by colons")
    parser.add_argument("--scheme", required=True, choices=SCHEMES)
    parser.add_argument("--param", type=float, help="beta for effective_number; T for exponential and chi_square")
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="text, .csv or .npy")
    parser.add_argument(
        "--plot",
        nargs="?",
        const="",
        metavar="IMAGE",
        help="draw weight against frequency (.png, .svg or .pdf; default: FILE's name with .png)",
    )
    parser.add_argument("-t", "--target-lang", help="the language to count (default: the second in the file names)")
    parser.add_argument("--train-subset", default="train", metavar="SPLIT", help="the split to count (default: train)")
    parser.add_argument("--ignore-prefix-size", type=int, metavar="N", help="leave out the first N of each target")
    parser.add_argument("--force", action="store_true", help="replace files that exist")
    return parser


def main(argv: list[str]) -> int:
    options, task_flags = _build_parser().parse_known_args(argv)
    check_scheme(options.scheme, options.param)
    if (options.ignore_prefix_size or 0) < 0:
        raise ValueError(f"--ignore-prefix-size must not be negative, got {options.ignore_prefix_size}")
    plot = None if options.plot is None else Path(options.plot or options.output.with_suffix(".png"))
    if plot is not None and plot.resolve() == options.output.resolve():
        raise ValueError(f"{plot} is named for both the weights and the plot")
    for path in filter(None, (options.output, plot)):
        if path.exists() and not options.force:
            raise FileExistsError(f"{path} exists, and may hold your edits; pass --force to replace it")

    logging.basicConfig(level=logging.WARNING)  # or importing fairseq does it, at the DEBUG level
    import xentw.plugin  # noqa: F401  (some tasks load their data only when repaired)
    from xentw.corpora.folders import count_folders

    split, language, skip = options.train_subset, options.target_lang, options.ignore_prefix_size
    vocabulary = count_folders(options.data, split, language, skip, task_flags)
    weights = class_weights(vocabulary, scheme=options.scheme, param=options.param)
    assert weights is not None
    # Everything is made before anything is written, so that a failure leaves no half-done work.
    files = {options.output: class_file_bytes(vocabulary, weights.numpy(), options.output.suffix)}
    if plot is not None:
        points = sorted({pair for pair in zip(vocabulary.counts, weights.tolist(), strict=True) if pair[0]})
        wide = max(weight for _, weight in points) > 20 * min(weight for _, weight in points)
        title, lines = f"Class weight against frequency: {options.scheme}", [chart.Line(options.scheme, points)]
        drawing = chart.line_chart(title, lines, across="count in the training targets", log_x=True, log_y=wide)
        files[plot] = chart.image_bytes(drawing, plot.suffix or ".png")
    for path, contents in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
    print("\n\n".join(summarise(vocabulary, weights.tolist())))
    print(f"\nWrote {' and '.join(map(str, files))}. Train with --class-weights {options.output}")
    return 0
