"""`xentw weights`: count the training targets, and write a class weights file to edit."""

import argparse
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from xentw import files
from xentw.weights import SCHEMES, Vocabulary, class_weights
from xentw.weights.class_file import class_file_bytes
from xentw.weights.classes import check_scheme
from xentw.weights.summary import summarise


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="xentw weights",
        description="Count the training targets, and write a file for --class-weights. From the folder alone it reads"
        " translation, language-model, classification and speech data, and train1, train2 and so on. Each sentence then"
        " counts once, and binarised data gets no language tags.",
        epilog="Add training's --task and that task's flags, to count its tags, sampling and limits on length too. In a"
        " .csv, a token that starts with =, +, - or @ gets an apostrophe in front, so that a spreadsheet does not run"
        " it; xentw takes it off again. Import the token column as text, or 007 may turn into 7.",
    )
    parser.add_argument("data", metavar="DATA", help="training's data folder, or several joined by colons")
    parser.add_argument("--scheme", required=True, choices=SCHEMES)
    parser.add_argument("--param", type=float, help="beta for effective_number; T for exponential and chi_square")
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="FILE", help=".csv, .npy, or text for any other name"
    )
    parser.add_argument(
        "--plot",
        nargs="?",
        const="",
        metavar="IMAGE",
        help="draw weight against frequency (.png, .svg or .pdf; default: FILE's name with .png); needs xentw[plot]",
    )
    parser.add_argument("-t", "--target-lang", help="the language to count (default: the second in the file names)")
    parser.add_argument(
        "--train-subset",
        default="train",
        metavar="SPLIT",
        help="the split to count, or speech manifests joined by commas (default: train)",
    )
    parser.add_argument(
        "--ignore-prefix-size",
        type=int,
        metavar="N",
        help="leave out the first N of each target (default: 0, or 1 for speech with a tag in front)",
    )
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
    outputs = {options.output: class_file_bytes(vocabulary, weights.numpy(), options.output.suffix)}
    if plot is not None:
        outputs[plot] = _plot(vocabulary, weights.tolist(), options.scheme, plot.suffix)
    # The weights come last: if the plot fails, the file that may hold edits is still there.
    for path, contents in reversed(outputs.items()):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_bytes(path, contents)

    print("\n\n".join(summarise(vocabulary, weights.tolist())))
    if not task_flags and not vocabulary.is_of_labels:
        print("\nEach sentence was counted once. For training's sampling and language tags, add its --task flags.")
    print(f"\nWrote {' and '.join(map(str, outputs))}. Train with --class-weights {shlex.quote(str(options.output))}")
    return 0


def _plot(vocabulary: Vocabulary, weights: Sequence[float], scheme: str, suffix: str) -> bytes:
    from matplotlib.figure import Figure  # an optional package

    from xentw.sweeps.chart import figure_bytes

    weight_of_count = {count: weight for count, weight in zip(vocabulary.counts, weights, strict=True) if count}
    counts = sorted(weight_of_count)
    is_wide = max(weight_of_count.values()) > 20 * min(weight_of_count.values())

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(counts, [weight_of_count[count] for count in counts], marker="o", markersize=3)
    axes.set_title(f"Class weight against frequency: {scheme}")
    axes.set(xlabel="count in the training targets", xscale="log")
    axes.set(ylabel="weight", yscale="log" if is_wide else "linear")
    axes.grid(alpha=0.3)
    return figure_bytes(figure, suffix)
