"""Measure whether class weights help a classifier: train one with no weights, with each scheme and with focal loss.

Finished runs are kept, so the same command picks up where an interrupted one stopped.
"""

import argparse
import hashlib
import json
import re
import shutil
import statistics
import sys
from pathlib import Path

from xentw.cli import logs, pipeline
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

Scores = dict[str, float]


def read_examples(path: Path) -> list[tuple[str, str]]:
    """Each line's first words, in lower case and apart from their punctuation, and its label."""
    examples = []
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            text, tab, label = line.rstrip().rpartition("\t")
            if not tab or len(label.split()) != 1:
                raise ValueError(f"{path}, line {number}: expected a text, a tab and a label of one word")
            examples.append((" ".join(re.findall(r"\w+|\S", text.lower())[:MOST_WORDS]), label))
    return examples


def preprocess(examples: dict[str, list[tuple[str, str]]], data: Path) -> None:
    unfinished = data.with_suffix(".unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir()
    for column, (part, flags) in enumerate({"input0": ["--thresholdsrc", "3"], "label": []}.items()):
        for split, rows in examples.items():
            text = unfinished / f"{split}.{part}"
            text.write_text("".join(f"{row[column]}\n" for row in rows), encoding="utf-8")
            flags += [f"--{split}pref", str(text)]
        command = ["fairseq-preprocess", "--only-source", *flags, "--destdir", unfinished / part]
        pipeline.run(command, data.with_name("preprocess.log"))
    unfinished.rename(data)


def best_epoch(log: Path) -> dict[str, Scores]:
    """The scores on both splits, at the epoch with the highest macro-F1 on the validation split."""
    epochs = {split: logs.read_records(log, split) for split in ("valid", "test")}
    best = max(range(len(epochs["valid"])), key=lambda epoch: epochs["valid"][epoch]["macro_f1"])
    return {split: {measure: epochs[split][best][measure] for measure in MEASURES} for split in epochs}


def markdown_table(results: dict[str, list[dict[str, Scores]]]) -> str:
    """Means, with the sample standard deviation over seeds."""

    def cell(values: list[float]) -> str:
        return f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")

    columns = [("valid", "macro_f1"), *(("test", measure) for measure in MEASURES)]
    rows = [["loss", *(" ".join(column) for column in columns)], ["---"] * (1 + len(columns))]
    for loss, runs in results.items():
        rows.append([loss, *(cell([run[split][measure] for run in runs]) for split, measure in columns)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def claim_output(output: Path, settings: dict[str, object]) -> None:
    """Refuse a folder that holds anything but earlier steps of this same experiment."""
    record = output / "settings.json"
    output.mkdir(parents=True, exist_ok=True)
    if not any(output.iterdir()):
        record.write_text(json.dumps(settings))
    elif not record.is_file() or json.loads(record.read_text()) != settings:
        raise ValueError(f"{output} holds other files, or a run with other settings; name another --output")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, help=f"folder of {', '.join(SPLITS.values())}: a text, a tab and a label")
    parser.add_argument("--output", type=Path, default=Path("xentw-classification"), help="folder for every step")
    parser.add_argument("--epochs", type=int, default=2, help="of each run")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each loss")
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=list(LOSSES), help="losses to compare")
    options = parser.parse_args()
    if min(options.epochs, options.seeds) < 1:
        parser.error("--epochs and --seeds must be positive")

    examples = {split: read_examples(options.data / name) for split, name in SPLITS.items()}
    labels = {label for _, label in examples["train"]}
    if unseen := {label for rows in examples.values() for _, label in rows} - labels:
        raise ValueError(f"{options.data / SPLITS['train']} has no example of {', '.join(sorted(unseen))}")
    updates = options.epochs * -(-len(examples["train"]) // BATCH_SIZE)
    flags = [*TRAINING, *f"--num-classes {len(labels)} --max-epoch {options.epochs}".split()]
    flags += f"--total-num-update {updates} --warmup-updates {updates // 10}".split()
    claim_output(options.output, {"flags": flags, "text": hashlib.sha256(json.dumps(examples).encode()).hexdigest()})
    data = options.output / "data-bin"
    if not data.exists():
        preprocess(examples, data)

    results: dict[str, list[dict[str, Scores]]] = {loss: [] for loss in options.losses}
    for seed in range(1, options.seeds + 1):  # seed by seed, so that an interrupted run has covered every loss
        for loss in results:
            log = options.output / f"{loss}-{seed}.log"
            if not log.exists():
                unfinished = log.with_suffix(".unfinished")
                unfinished.unlink(missing_ok=True)
                command = ["fairseq-train", data, *flags, *LOSSES[loss], "--seed", seed, "--save-dir", options.output]
                pipeline.run(command, unfinished, threads=1)
                unfinished.rename(log)
                print(f"Trained {log.stem}", flush=True)
            results[loss].append(best_epoch(log))

    (options.output / "results.json").write_text(json.dumps(results, indent=1))
    print(f"\n{markdown_table(results)}\nWrote {options.output / 'results.json'}")


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
