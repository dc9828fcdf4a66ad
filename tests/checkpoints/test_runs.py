"""The digests of the validation data, under each kind of task."""

from types import SimpleNamespace

import pytest
from fairseq import tasks

from tests.support.corpora import TASKS, configure, data_of, write_corpora
from xentw.checkpoints.runs import Run


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_corpora(tmp_path_factory.mktemp("corpora"), "joined")


def digests(cfg):
    task = tasks.setup_task(cfg.task)
    task.load_dataset(cfg.dataset.valid_subset, combine=False, epoch=1)
    return Run.of_trainer(SimpleNamespace(cfg=cfg, task=task, get_criterion=object)).record.validation


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ("round_robin", "speech") else pytest.mark.slow) for name in TASKS]
)
def test_the_same_data_has_the_same_digests_and_other_data_has_others(root, name):
    cfg = configure(data_of(root, name), name)
    first = digests(cfg)
    assert digests(cfg) == first
    cfg.dataset.valid_subset = "valid_fr" if name == "speech" else "train"
    other = digests(cfg)
    assert first.keys() == other.keys() != set()
    assert all(first[key] != other[key] for key in first)


def test_tokens_that_are_sampled_anew_at_each_reading_are_left_out(root):
    cfg = configure(data_of(root, "speech"), "speech", "--config-yaml", "sampling.yaml", "--valid-subset", "train_de")
    assert digests(cfg).keys() == {"lengths"}
