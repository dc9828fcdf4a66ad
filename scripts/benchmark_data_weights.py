"""Time the loading of data weights files, and measure what stays in memory.

python scripts/benchmark_data_weights.py [--sentences N] [--words N]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from xentw.weights.data_file import read_data_weights


def write(path: Path, sentences: int, weights_a_line: int) -> None:
    block = np.random.default_rng(0).uniform(0, 2, (1000, weights_a_line))
    lines = [" ".join(f"{weight:.2f}" for weight in row).encode() + b"\n" for row in block]
    with path.open("wb") as file:
        for start in range(0, sentences, len(lines)):
            file.write(b"".join(lines[: sentences - start]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=int, default=10_000_000)
    parser.add_argument("--words", type=int, default=20, help="in each sentence")
    options = parser.parse_args()
    lengths = np.full(options.sentences, options.words + 1, dtype=np.int32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "train.weights"
        write(path, 1, 1)
        read_data_weights(path, "sentence", lengths[:1])  # compiles the parser, or loads it from Numba's cache
        for kind, weights_a_line in (("sentence", 1), ("token", options.words)):
            write(path, options.sentences, weights_a_line)
            start = time.perf_counter()
            weights = read_data_weights(path, kind, lengths)
            seconds = time.perf_counter() - start
            held = sum(array.nbytes for array in vars(weights).values())
            print(
                f"{kind:8} {len(weights):,} lines, {path.stat().st_size / 1e6:,.0f} MB of text:"
                f" {seconds:.1f} s, {held / 1e6:,.0f} MB held"
            )


if __name__ == "__main__":
    main()
