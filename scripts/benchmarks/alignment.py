"""Time batched hard alignment against fairseq's loop over sentences, and check that they agree.

python scripts/benchmarks/alignment.py [--shape BATCH TARGET SOURCE] [--output docs/benchmarks/alignment.json]
"""

import argparse

import torch
from fairseq.utils import extract_hard_alignment
from measuring import measure
from results import save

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
    parser.add_argument("--output", help="a JSON file to keep the table in")
    arguments = parser.parse_args()
    batch, target_width, source_width = arguments.shape
    torch.manual_seed(0)
    attention = torch.randn(batch, target_width, source_width).softmax(dim=-1)
    source, target = sentences(batch, source_width), sentences(batch, target_width)

    def loop() -> list:
        return [extract_hard_alignment(*sentence, PAD, EOS) for sentence in zip(attention, source, target, strict=True)]

    def batched() -> list:
        return extract_hard_alignments(attention, source, target, PAD, EOS)

    if loop() != batched():
        raise SystemExit("the results differ")
    rows = measure({"fairseq, a sentence at a time": loop, "xentw": batched}, attention.device, rounds=7)
    save(arguments.output, f"alignment {batch}x{target_width}x{source_width}", rows)


if __name__ == "__main__":
    main()
