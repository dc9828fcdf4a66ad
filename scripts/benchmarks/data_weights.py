"""Time the loading of data weights files, beside `numpy.loadtxt`, which checks nothing against the data."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from results import save

from xentw.weights.data_file import read_data_weights


def write(path: Path, sentences: int, weights_a_line: int) -> None:
    block = np.random.default_rng(0).uniform(0, 2, (1000, weights_a_line))
    lines = [" ".join(f"{weight:.2f}" for weight in row).encode() + b"\n" for row in block]
    with path.open("wb") as file:
        for start in range(0, sentences, len(lines)):
            file.write(b"".join(lines[: sentences - start]))


def timed(name: str, load: Callable[..., object], *arguments: object) -> dict[str, object]:
    start = time.perf_counter()
    load(*arguments)
    return {"name": name, "seconds": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=int, default=2_000_000)
    parser.add_argument("--words", type=int, default=20, help="in each sentence")
    parser.add_argument("--output", help="a JSON file to keep the tables in")
    options = parser.parse_args()
    lengths = np.full(options.sentences, options.words + 1, dtype=np.int32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.weights"
        for kind, weights_a_line in (("sentence", 1), ("token", options.words)):
            write(path, options.sentences, weights_a_line)
            rows = [timed("numpy.loadtxt", np.loadtxt, path), timed("xentw", read_data_weights, path, kind, lengths)]
            save(options.output, f"{kind} weights", rows, sentences=options.sentences, bytes=path.stat().st_size)


if __name__ == "__main__":
    main()
