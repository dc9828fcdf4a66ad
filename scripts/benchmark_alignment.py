"""Time batched hard alignment against fairseq's loop over sentences, and check that they agree.

python scripts/benchmark_alignment.py [--shape BATCH TARGET SOURCE]
"""

import argparse
import statistics
import timeit

import torch
from fairseq.utils import extract_hard_alignment

from xentw.utils import extract_hard_alignments

PAD, EOS = 1, 2


def sentences(batch: int, width: int) -> torch.Tensor:
    """Right-padded sentences that fill between half of the width and all of it."""
    ends = torch.randint(width // 2, width, (batch, 1))
    tokens = torch.randint(4, 1000, (batch, width)).scatter(1, ends, EOS)
    return tokens.masked_fill(torch.arange(width) > ends, PAD)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=(128, 50, 50))
    batch, target_width, source_width = parser.parse_args().shape
    torch.manual_seed(0)
    attention = torch.randn(batch, target_width, source_width).softmax(dim=-1)
    source, target = sentences(batch, source_width), sentences(batch, target_width)

    def loop() -> list:
        return [extract_hard_alignment(*sentence, PAD, EOS) for sentence in zip(attention, source, target, strict=True)]

    def batched() -> list:
        return extract_hard_alignments(attention, source, target, PAD, EOS)

    if loop() != batched():
        raise SystemExit("the results differ")
    slow, fast = (statistics.median(timeit.repeat(run, number=1, repeat=21)) for run in (loop, batched))
    print(f"{batch} x {target_width} x {source_width}, {torch.get_num_threads()} threads, median of 21 runs")
    print(f"fairseq, a sentence at a time  {1000 * slow:8.2f} ms")
    print(f"xentw, batched                 {1000 * fast:8.2f} ms  ({slow / fast:.0f} times as fast)")


if __name__ == "__main__":
    main()
