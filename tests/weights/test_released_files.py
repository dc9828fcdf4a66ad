"""Files that `xentw weights` of each release wrote give the weights that it read from them.

Beside the files are the data that they were counted on, and in `expected.json` those weights.
"""

import json
from pathlib import Path

import pytest
from fairseq import tasks

from tests.support.corpora import configure

RELEASED = Path(__file__).parents[1] / "released"
CLASSIFIER = "--task sentence_prediction --num-classes 3 --criterion sentence_prediction_xent_w".split()


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
@pytest.mark.parametrize(("data", "task", "flags"), [("tokens", "language_model", []), ("labels", None, CLASSIFIER)])
def test_they_give_the_weights_of_their_release(version, data, task, flags, caplog):
    folder = RELEASED / version / "weights"
    expected = json.loads((folder / "expected.json").read_text())
    cfg = configure(folder / data, task, *flags)
    for suffix in (".txt", ".csv", ".npy"):
        cfg.criterion.class_weights = str(folder / f"{data}{suffix}")
        criterion = tasks.setup_task(cfg.task).build_criterion(cfg.criterion)
        assert criterion.class_weight.tolist() == expected[f"{data}{suffix}"]
    assert not [record for record in caplog.records if record.levelname == "WARNING" and "xentw" in record.name]
