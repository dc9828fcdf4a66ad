"""The runs whose checkpoints are in tests/released, and the script that wrote them.

To write them anew, run this file with a release of xentw installed, on each fairseq:

    python tests/support/released_runs.py v3
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import fairseq

from tests.support.classification import CLASSIFIER, write_classification
from tests.support.commands import run
from tests.support.training import COMMON, TRANSFORMER, binarise, write_corpus

RELEASED = Path(__file__).parents[1] / "released"
HOST = "official" if fairseq.__version__ == "0.12.2" else "fork"
OTHER_HOST = "fork" if HOST == "official" else "official"

_SHARED = [*COMMON, *"--loss-backend reference --save-interval-updates 5 --max-update 10 --save-dir run".split()]
_NARROW = "--encoder-embed-dim 4 --encoder-ffn-embed-dim 4 --dropout 0.1 --label-smoothing 0.1".split()
_TRANSLATION = ["data", *TRANSFORMER, *_NARROW, *"--decoder-embed-dim 4 --decoder-ffn-embed-dim 4".split()]
_RUNS = {
    "weighted": [
        *_TRANSLATION,
        *"--criterion label_smoothed_xent_w --class-weight-scheme inverse_sqrt --smoothing-prior unigram".split(),
        *"--task translation_w --data-weights weights --eval-bleu --eval-bleu-args".split(),
        '{"beam": 1, "max_len_b": 3}',
    ],
    "plain": [*_TRANSLATION, *"--criterion label_smoothed_xent_w --lr-scheduler reduce_lr_on_plateau".split()],
    "classifier": [
        *["labelled", *CLASSIFIER, *_NARROW],
        *"--criterion sentence_prediction_xent_w --class-weight-scheme inverse".split(),
    ],
    "distilled": [*_TRANSLATION, *"--criterion label_smoothed_xent_w_with_distillation --teacher teacher.pt".split()],
    "rdrop": [
        *_TRANSLATION,
        *"--criterion label_smoothed_xent_w_with_rdrop --rdrop-alpha 2 --class-weight-scheme inverse_sqrt".split(),
        *"--best-checkpoint-metric loss --patience 5 -s src -t tgt".split(),
    ],
}
NAMES = {
    "v1": ["weighted", "plain", "classifier"],
    "v2": ["weighted", "plain", "classifier", "distilled"],
    "v3": ["weighted", "plain", "classifier", "distilled", "rdrop"],
}
_LOGGED = {"train_inner": ("num_updates", "loss", "gnorm"), "valid": ("valid_num_updates", "valid_loss")}


def released_checkpoint(version, name, host=HOST):
    """The checkpoint after 5 of the run's 10 updates."""
    return RELEASED / version / "checkpoints" / host / f"{name}.pt"


def released_run(version, name, host=HOST):
    """The run's "arguments", and its "log" after that checkpoint. Its paths are those that `lay_out` makes."""
    return json.loads(released_checkpoint(version, name, host).with_suffix(".json").read_text())


def lay_out(folder):
    """Write the runs' data into `folder`."""
    data = binarise(write_corpus(folder / "text"), folder / "data")
    (data / "train.weights").write_text("2\n0.5\n" * 32)
    write_classification(folder / "labelled", sizes=(("train", 80), ("valid", 20)))
    return folder


def later_log(result):
    log = {}
    for tag, (updates, *others) in _LOGGED.items():
        log[tag] = [{key: row[key] for key in (updates, *others)} for row in result.records(tag) if row[updates] > 5]
    return log


def write(version, folder):
    lay_out(folder)
    for name in NAMES[version]:
        arguments = [*_RUNS[name], *_SHARED]
        result = run("fairseq-train", *arguments, cwd=folder)
        path = released_checkpoint(version, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "run/checkpoint_1_5.pt", path)
        record = {"arguments": arguments, "log": later_log(result)}
        path.with_suffix(".json").write_text(json.dumps(record) + "\n")
        if name == "plain":
            shutil.copy(path, folder / "teacher.pt")
        shutil.rmtree(folder / "run")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(sys.argv[1], Path(scratch))
