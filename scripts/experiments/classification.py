"""Measure whether class weights help a classifier: train one with no weights, with each scheme and with focal loss.

Finished runs are kept, so the same command picks up where an interrupted one stopped.
"""

import math
import re
from pathlib import Path
from typing import NamedTuple

from experimenting import (
    Scores,
    claim_output,
    digest,
    make_parser,
    markdown,
    mean_and_spread,
    positive,
    run_script,
    unfinished,
    write_results,
)

from xentw import files
from xentw.demo import pipeline
from xentw.sweeps import logs
from xentw.weights import SCHEMES

LOSSES = {
    "none": [],
    **{scheme: ["--class-weight-scheme", scheme] for scheme in SCHEMES},
    "focal": ["--focal-gamma", "2"],
}
MEASURES = ("accuracy", "balanced_accuracy", "macro_f1")
SPLITS = {"train": "train.tsv", "valid": "dev.tsv", "test": "test.tsv"}
MOST_WORDS = 22
BATCH_SIZE = 128
TRAINING = f"""
    --task sentence_prediction --criterion sentence_prediction_xent_w --init-token 0 --max-positions {MOST_WORDS + 2}
    --arch roberta --encoder-layers 1 --encoder-embed-dim 32 --encoder-ffn-embed-dim 32 --encoder-attention-heads 1
    --dropout 0 --attention-dropout 0 --optimizer adam --lr 0.007 --lr-scheduler polynomial_decay --clip-norm 1
    --batch-size {BATCH_SIZE} --valid-subset valid,test --no-save --num-workers 0 --log-format json --cpu
""".split()


class Example(NamedTuple):
    text: str
    label: str


def read_examples(path: Path) -> list[Example]:
    """Each line's first words, in lower case and apart from their punctuation, and its label."""
    examples = []
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            text, tab, label = line.rstrip().rpartition("\t")
            if not tab or len(label.split()) != 1:
                raise ValueError(f"{path}, line {number}: expected a text, a tab and a label of one word")
            words = re.findall(r"\w+|\S", text.lower())
            examples.append(Example(" ".join(words[:MOST_WORDS]), label))
    return examples


def preprocess(examples: dict[str, list[Example]], data: Path) -> None:
    for split, rows in examples.items():
        files.write_text(data / f"{split}.input0", "".join(f"{row.text}\n" for row in rows))
        files.write_text(data / f"{split}.label", "".join(f"{row.label}\n" for row in rows))
    for part, flags in {"input0": ["--thresholdsrc", "3"], "label": []}.items():
        flags += [f"--{split}pref={data / split}.{part}" for split in examples]
        command = ["fairseq-preprocess", "--only-source", *flags, "--destdir", data / part]
        pipeline.run(command, data.with_name("preprocess.log"))


def best_epoch(log: Path) -> dict[str, Scores]:
    """The scores on both splits, at the epoch with the highest macro-F1 on the validation split."""
    epochs = {split: logs.read_records(log, split) for split in ("valid", "test")}
    best = max(range(len(epochs["valid"])), key=lambda epoch: epochs["valid"][epoch]["macro_f1"])
    return {split: {measure: epochs[split][best][measure] for measure in MEASURES} for split in epochs}


def markdown_table(results: dict[str, list[dict[str, Scores]]]) -> str:
    columns = [("valid", "macro_f1"), *(("test", measure) for measure in MEASURES)]
    rows = [
        [loss, *(mean_and_spread([run[split][measure] for run in runs]) for split, measure in columns)]
        for loss, runs in results.items()
    ]
    return markdown(["loss", *(" ".join(column) for column in columns)], rows)


def main() -> None:
    layout = f"folder of {', '.join(SPLITS.values())}: a text, a tab and a label"
    parser = make_parser(__doc__, "xentw-classification", layout)
    parser.add_argument("--epochs", type=positive, default=2, help="of each run")
    parser.add_argument("--seeds", type=positive, default=3, help="runs of each loss")
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=list(LOSSES), help="losses to compare")
    options = parser.parse_args()

    examples = {split: read_examples(options.data / name) for split, name in SPLITS.items()}
    labels = {example.label for example in examples["train"]}
    if unseen := {example.label for rows in examples.values() for example in rows} - labels:
        raise ValueError(f"{options.data / SPLITS['train']} has no example of {', '.join(sorted(unseen))}")
    updates = options.epochs * math.ceil(len(examples["train"]) / BATCH_SIZE)
    flags = [*TRAINING, *f"--num-classes {len(labels)} --max-epoch {options.epochs}".split()]
    flags += f"--total-num-update {updates} --warmup-updates {updates // 10}".split()
    claim_output(options.output, {"flags": flags, "text": digest(examples)})
    data = options.output / "data-bin"
    if not data.exists():
        with unfinished(data) as draft:
            preprocess(examples, draft)

    results: dict[str, list[dict[str, Scores]]] = {loss: [] for loss in options.losses}
    for seed in range(1, options.seeds + 1):  # seed by seed, so that an interrupted run has covered every loss
        for loss in results:
            log = options.output / f"{loss}-{seed}.log"
            if not log.exists():
                draft = log.with_suffix(".unfinished")
                draft.unlink(missing_ok=True)
                command = ["fairseq-train", data, *flags, *LOSSES[loss], "--seed", seed, "--save-dir", options.output]
                pipeline.run(command, draft, threads=1)
                draft.rename(log)
                print(f"Trained {log.stem}", flush=True)
            results[loss].append(best_epoch(log))

    write_results(options.output, results, markdown_table(results))


if __name__ == "__main__":
    run_script(main)
