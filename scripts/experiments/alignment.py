"""Does guided training lower the alignment error rate? Train one tiny model without it and one with it.

python scripts/experiments/alignment.py DATA

DATA holds one `*train.tsv` and one `*test.tsv`, as XL-WA has them: source, target and `i-j` links, tab-separated.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import torch
from experimenting import run_script
from fairseq import checkpoint_utils

from xentw import files
from xentw.demo import pipeline
from xentw.utils import alignment_error_rate, extract_hard_alignments, read_links

TRAINING = """
    --criterion label_smoothed_xent_w_with_alignment --load-alignments --label-smoothing 0.1
    --arch transformer_align --alignment-layer 0 --alignment-heads 1 --full-context-alignment
    --encoder-layers 1 --encoder-embed-dim 64 --encoder-ffn-embed-dim 128 --encoder-attention-heads 2
    --decoder-layers 1 --decoder-embed-dim 64 --decoder-ffn-embed-dim 128 --decoder-attention-heads 2
    --share-all-embeddings --no-scale-embedding --dropout 0.1 --optimizer adam --lr 0.005 --max-tokens 1000
    --cpu --num-workers 0 --required-batch-size-multiple 1 --disable-validation --no-epoch-checkpoints
"""


def prepare(data: Path, work: Path) -> None:
    """Write SPLIT.src, SPLIT.tgt and SPLIT.links in lower case, and binarise them into `work / "bin"`."""
    for split in ("train", "test"):
        found = sorted(data.glob(f"*{split}.tsv"))
        if len(found) != 1:
            raise ValueError(f"{data}: expected one *{split}.tsv, found {len(found)}")
        (table,) = found
        rows = [line.split("\t") for line in table.read_text(encoding="utf-8-sig").lower().splitlines() if line]
        if any(len(row) != 3 for row in rows):
            raise ValueError(f"{table}: expected three tab-separated columns on every line")
        for suffix, column in zip(("src", "tgt", "links"), zip(*rows, strict=True), strict=True):
            files.write_text(work / f"{split}.{suffix}", "".join(f"{cell}\n" for cell in column))
    splits = ["--trainpref", work / "train", "--validpref", work / "test", "--testpref", work / "test"]
    vocabulary = ["--joined-dictionary", "--thresholdsrc", 2]
    languages = ["-s", "src", "-t", "tgt", "--align-suffix", "links"]
    pipeline.run(["fairseq-preprocess", *splits, *vocabulary, *languages, "--destdir", work / "bin"], work / "log")


@torch.no_grad()
def align(checkpoint: Path) -> list[list[tuple[int, int]]]:
    """The model's links for the test pairs, in their order, with the reference translation as the decoder's input."""
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(checkpoint)])
    task.load_dataset("test")
    dataset, dictionary = task.dataset("test"), task.target_dictionary
    batch = dataset.collater([dataset[index] for index in range(len(dataset))])
    _, extra = model.eval()(**batch["net_input"])
    (attention,) = extra["attn"]
    source, target = batch["net_input"]["src_tokens"], batch["target"]
    links = extract_hard_alignments(attention, source, target, dictionary.pad(), dictionary.eos())
    return [links[row] for row in batch["id"].argsort()]


def diagonal(work: Path) -> list[list[tuple[int, int]]]:
    """What needs no model: each target word linked to the source word at the same relative position."""
    sources, targets = (
        [len(line.split()) for line in (work / f"test.{side}").read_text(encoding="utf-8").splitlines()]
        for side in ("src", "tgt")
    )
    return [
        [(int((word + 0.5) * source / target), word) for word in range(target)]
        for source, target in zip(sources, targets, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    logging.getLogger("fairseq").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        prepare(options.data, work)
        sure, possible = (read_links(work / "test.links", possible=possible) for possible in (False, True))

        def report(name: str, links: list[list[tuple[int, int]]]) -> None:
            print(f"{name:24} alignment error rate {alignment_error_rate(links, sure, possible):.1%}", flush=True)

        report("the diagonal", diagonal(work))
        for weight in (0, 0.05, 1):
            save_dir = work / f"lambda-{weight}"
            schedule = ["--max-epoch", options.epochs, "--save-interval", options.epochs, "--seed", options.seed]
            flags = ["--alignment-lambda", weight, "--save-dir", save_dir]
            pipeline.run(["fairseq-train", work / "bin", *TRAINING.split(), *schedule, *flags], work / "log")
            report(f"--alignment-lambda {weight}", align(save_dir / "checkpoint_last.pt"))


if __name__ == "__main__":
    run_script(main)
