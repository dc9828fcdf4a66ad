"""Files that `xentw weights` of each release wrote give the weights that it read from them.

Beside the files are the data that they were counted on, and in `expected.json` those weights.
"""

import itertools
import json
from pathlib import Path

import pytest

from tests.support.corpora import configure, weighting_of

RELEASED = Path(__file__).parents[1] / "released"
CLASSIFIER = "--task sentence_prediction --num-classes 3 --criterion sentence_prediction_xent_w".split()


@pytest.mark.parametrize(("data", "task", "flags"), [("tokens", "language_model", []), ("labels", None, CLASSIFIER)])
def test_they_give_the_weights_of_their_release(data, task, flags, caplog):
    cfg = configure(data, task, *flags)
    for version, suffix in itertools.product(("v1", "v2", "v3"), (".txt", ".csv", ".npy")):
        folder = RELEASED / version / "weights"
        expected = json.loads((folder / "expected.json").read_text())
        cfg.task.data = str(folder / data)
        cfg.criterion.class_weights = str(folder / f"{data}{suffix}")
        assert weighting_of(cfg).class_weight.tolist() == expected[f"{data}{suffix}"]
    assert not [record for record in caplog.records if record.levelname == "WARNING" and "xentw" in record.name]
