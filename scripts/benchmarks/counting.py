"""Time how long a task takes to load and count its training targets.

python scripts/benchmarks/counting.py [--tokens N] [--output docs/benchmarks/counting.json]

The data takes 2.5 bytes a token in the temporary folder.
"""

import argparse
import logging
import struct
import tempfile
import time
from pathlib import Path

import numpy as np
from results import save

CLASSES, LENGTH, SENTENCES_AT_ONCE = 32_000, 25, 40_000
TASKS = {
    "translation": "--source-lang src --target-lang tgt",
    "language_modeling": "--tokens-per-sample 512",
    "denoising": "--tokens-per-sample 512 --replace-length 1",
}


def write(folder: Path, blocks: int) -> None:
    """One file of Zipf-distributed sentences, in fairseq's format and under each task's name for it."""
    shares = 1 / np.arange(1, CLASSES - 3)
    block = 4 + np.random.default_rng(0).choice(len(shares), (SENTENCES_AT_ONCE, LENGTH), p=shares / shares.sum())
    block[:, -1] = 2
    sentences = blocks * SENTENCES_AT_ONCE
    with (folder / "train.bin").open("wb") as file:
        file.writelines([block.astype(np.uint16).tobytes()] * blocks)
    with (folder / "train.idx").open("wb") as file:  # by hand, since fairseq's writer takes a sentence at a time
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 8, sentences))
        np.full(sentences, LENGTH, dtype=np.int32).tofile(file)
        np.arange(0, 2 * LENGTH * sentences, 2 * LENGTH, dtype=np.int64).tofile(file)
    (folder / "dict.txt").write_text("".join(f"w{index} 1\n" for index in range(len(shares))))
    for side in ("src", "tgt"):
        (folder / f"dict.{side}.txt").symlink_to("dict.txt")
        for suffix in ("bin", "idx"):
            (folder / f"train.src-tgt.{side}.{suffix}").symlink_to(f"train.{suffix}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=10**9, help="rounded up to a million")
    parser.add_argument("--output", help="a JSON file to keep the table in")
    options = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)  # or importing fairseq does it, at the DEBUG level
    import xentw.plugin  # noqa: F401
    from xentw.corpora.folders import count_folders

    blocks = -(-options.tokens // (LENGTH * SENTENCES_AT_ONCE))
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), blocks)
        start = time.perf_counter()
        stored = np.memmap(f"{folder}/train.bin", np.uint16, "r").reshape(blocks, -1)
        expected = sum(np.bincount(block, minlength=CLASSES) for block in stored)
        rows = [{"name": "numpy.bincount of the bare file", "seconds": time.perf_counter() - start}]
        for task, flags in TASKS.items():
            start = time.perf_counter()
            counts = count_folders(folder, "train", None, 0, ["--task", task, *flags.split()]).counts
            rows.append({"name": f"xentw, {task}", "seconds": time.perf_counter() - start})
            if list(counts[4:CLASSES]) != expected[4:].tolist():
                raise SystemExit(f"{task}: the counts of the words are wrong")
        save(options.output, "counting", rows, tokens=stored.size)


if __name__ == "__main__":
    main()
