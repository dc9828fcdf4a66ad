"""`xentw weights`: count the training targets, and write a class weights file to edit."""

import argparse
import io
import itertools
import logging
import os
import re
from pathlib import Path

import numpy as np

from xentw.weights import SCHEMES, Vocabulary, class_weights
from xentw.weights.class_file import class_file_bytes
from xentw.weights.counts import count_tokens, label_vocabulary
from xentw.weights.schemes import scheme_arguments

_SHOWN = 10


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="xentw weights", description="Count the binarised training targets, and write a file for --class-weights."
    )
    parser.add_argument("data", metavar="DATA", help="folder from fairseq-preprocess, or several joined by colons")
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
    parser.add_argument("--force", action="store_true", help="replace files that exist")
    return parser


def main(argv: list[str]) -> int:
    options = _build_parser().parse_args(argv)
    scheme_arguments(options.scheme, options.param)
    plot = None if options.plot is None else Path(options.plot or options.output.with_suffix(".png"))
    if plot is not None and plot.resolve() == options.output.resolve():
        raise ValueError(f"{plot} is named for both the weights and the plot")
    for path in filter(None, (options.output, plot)):
        if path.exists() and not options.force:
            raise FileExistsError(f"{path} exists, and may hold your edits; pass --force to replace it")

    folders = [Path(folder) for folder in options.data.split(os.pathsep)]
    vocabulary = _count(folders, options.train_subset, options.target_lang)
    weights = class_weights(vocabulary, scheme=options.scheme, param=options.param).numpy()
    # Everything is made before anything is written, so that a failure leaves no half-done work.
    files = {options.output: class_file_bytes(vocabulary, weights, options.output.suffix)}
    if plot is not None:
        files[plot] = _draw(vocabulary, weights, options.scheme, plot.suffix)
    for path, contents in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
    print(_summary(vocabulary, weights))
    print(f"\nWrote {' and '.join(map(str, files))}. Train with --class-weights {options.output}")
    return 0


def _count(folders: list[Path], split: str, language: str | None) -> Vocabulary:
    logging.basicConfig(level=logging.WARNING)  # or importing fairseq does it, at the DEBUG level
    from fairseq.data import Dictionary, data_utils

    # As in training, the first shard's dictionary serves them all.
    subfolder, ending, dictionary_name = _layout(folders[0], split, language)
    dictionary_file = folders[0] / subfolder / dictionary_name
    try:
        dictionary = Dictionary.load(str(dictionary_file))
    except (RuntimeError, ValueError) as error:
        raise ValueError(f"{dictionary_file}: {error}") from None
    counts = np.zeros(len(dictionary), dtype=np.int64)
    for folder in folders:
        for part in itertools.count():  # training joins train, train1, train2, ...
            prefix = folder / subfolder / f"{split}{part or ''}{ending}"
            dataset = data_utils.load_indexed_dataset(str(prefix), dictionary)
            if dataset is None and part == 0:
                raise FileNotFoundError(f"{prefix}.bin: no such file; DATA is what fairseq-preprocess wrote")
            if dataset is None:
                break
            counts += count_tokens(dataset, len(dictionary))
    if subfolder:
        return label_vocabulary(dictionary, counts)
    return Vocabulary(tuple(dictionary.symbols), tuple(counts.tolist()), dictionary.pad())


def _layout(folder: Path, split: str, language: str | None) -> tuple[str, str, str]:
    """The subfolder of the targets, what follows the split in their names, and the name of their dictionary."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder}: no such folder")
    if (folder / "label" / "dict.txt").exists():  # classification
        return "label", "", "dict.txt"
    if (folder / "dict.txt").exists():  # language modelling
        return "", "", "dict.txt"
    pattern = re.compile(rf"{re.escape(split)}(\.([^.]+)\.([^.]+))(\.idx)?")
    sides = {match[1]: (match[2], match[3]) for file in folder.iterdir() if (match := pattern.fullmatch(file.name))}
    endings = sorted(
        ending
        for ending, (pair, side) in sides.items()
        if (side == language if language else pair.endswith(f"-{side}"))
    )
    if len(endings) != 1:
        found = ", ".join(split + ending for ending in endings or sorted(sides)) or "no binarised data"
        raise ValueError(f"{folder}: expected one set of {split} targets, found {found}; see --target-lang")
    return "", endings[0], f"dict.{sides[endings[0]][1]}.txt"


def _summary(vocabulary: Vocabulary, weights: np.ndarray) -> str:
    counts = np.array(vocabulary.counts)
    seen = np.flatnonzero(counts)
    heaviest_first = seen[np.lexsort((counts[seen], -weights[seen]))]
    lines = [
        f"{counts.sum():,} training targets in {len(seen):,} of {len(counts):,} classes;"
        f" the average target weighs {np.average(weights, weights=counts):.3g}."
    ]
    for title, indices in (("heaviest", heaviest_first[:_SHOWN]), ("lightest", heaviest_first[::-1][:_SHOWN])):
        lines.append(f"\n{'weight':>10} {'count':>12}  {title}")
        for index in indices:
            token = vocabulary.tokens[index]
            # A token may hold control codes, which a terminal would obey.
            lines.append(
                f"{weights[index]:10.4g} {counts[index]:12,}  {token if token.isprintable() else ascii(token)}"
            )
    return "\n".join(lines)


def _draw(vocabulary: Vocabulary, weights: np.ndarray, scheme: str, suffix: str) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    counts, first = np.unique(vocabulary.counts, return_index=True)
    counts, weights = counts[counts > 0], weights[first[counts > 0]]
    figure = Figure(figsize=(7, 4.2), dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="grey", linestyle="--", linewidth=1, label="no weights")
    axes.plot(counts, weights, marker="o", markersize=3, linewidth=1, label=scheme)
    axes.set(xscale="log", yscale="log" if weights.max() > 20 * weights.min() else "linear")
    axes.set(xlabel="count in the training targets", ylabel="weight", title="Class weight against frequency")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.grid(alpha=0.3)
    axes.legend()
    image = io.BytesIO()
    figure.savefig(image, format=suffix.removeprefix(".") or "png")
    return image.getvalue()
