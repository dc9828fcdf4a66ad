"""Which counts a criterion takes, what it says about them, and what its checkpoints keep."""

import io
import logging
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
import yaml
from fairseq import checkpoint_utils, tasks
from fairseq.data import BaseWrapperDataset, Dictionary

from tests.support.commands import run
from tests.support.corpora import configure, flags_of, weighting_of
from tests.support.sweeps import CONFIGS, SMALL_MODEL, launch_folder
from tests.support.training import train
from xentw.checkpoints.format import Record
from xentw.criterions import LabelSmoothedXentWConfig
from xentw.criterions.weighting import Weighting

INVERSE = ("--class-weight-scheme", "inverse")
UNIGRAM = ("--smoothing-prior", "unigram", "--label-smoothing", "0.1")
CLASSIFIER = "--task sentence_prediction --num-classes 2 --criterion sentence_prediction_xent_w".split()


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "xentw")
    return caplog


@pytest.mark.parametrize(
    ("scheme", "released"),
    [
        ("inverse", "04dd436216084448"),
        ("inverse_sqrt", "a46643be1c18c814"),
        ("effective_number", "57e0d746038ec592"),
        ("exponential", "1250ff49243cbf48"),
        ("chi_square", "29d07e7b50e7ff15"),
    ],
)
def test_the_dictionary_gives_the_digest_of_the_first_release(scheme, released, log):
    lines = "".join(f"w{rank} {1000 // rank}\n" for rank in range(1, 301)) + "madeupword0000 0\n"
    task = SimpleNamespace(target_dictionary=Dictionary.load(io.StringIO(lines)))
    flags = {"class_weight_scheme": scheme, "smoothing_prior": "unigram", "label_smoothing": 0.1}
    assert Weighting(LabelSmoothedXentWConfig(class_counts="dictionary", **flags), task).digest.startswith(released)
    with pytest.raises(ValueError, match=r"cannot count .* of SimpleNamespace.*--class-counts dictionary"):
        Weighting(LabelSmoothedXentWConfig(**flags), task)


def test_the_prior_and_the_bands_leave_out_what_is_never_a_target(joined):
    cfg = configure(joined / "pairs", "translation", *UNIGRAM, "--report-frequency-bands")
    task = tasks.setup_task(cfg.task)
    english = [index for index, piece in enumerate(task.target_dictionary.symbols) if re.fullmatch("▁?[abcd]+", piece)]
    weighting = weighting_of(cfg, task)
    assert not weighting.smoothing_prior[english].any()
    assert not weighting.bands[english].any()
    cfg.criterion.class_counts = "dictionary"
    assert weighting_of(cfg).smoothing_prior[english].sum() > 0.1


def test_the_log_at_start_up(pieces, log):
    cfg = configure(pieces / "pairs", "sampled", *INVERSE)
    task = tasks.setup_task(cfg.task)
    weights = weighting_of(cfg, task).class_weight
    assert "class weights from the scheme inverse on the targets counted in train\n" in log.text
    assert re.search(rf"the mean target weighs 1, and they range from [\d.]+ to {weights.max():.4g}\n", log.text)
    assert re.search(rf"heaviest: \S+ {weights.max():.4g} \(n=\d+\)", log.text)
    assert f"special: </s> {weights[2]:.4g} (n=32), <unk> " in log.text
    german, french = (weights[task.target_dictionary.index(tag)] for tag in ("__de__", "__fr__"))
    assert f"tags: __de__ {german:.4g} (n=24), __fr__ {french:.4g} (n=8), __en__ 1 (n=0)\n" in log.text


@pytest.fixture
def labels(tmp_path):
    """Nine labels `1` and one `0`, so that fairseq's first class is the label `1`."""
    for part, dictionary, text in (("input0", "w 10\n", "w\n" * 10), ("label", "1 9\n0 1\n", "1\n" * 9 + "0\n")):
        (tmp_path / part).mkdir()
        (tmp_path / part / "dict.txt").write_text(dictionary)
        (tmp_path / part / "train").write_text(text)
    return tmp_path


def test_each_label_is_logged_with_its_weight(labels, log):
    (labels / "weights").write_text("0 5\n1 0.5\n")
    weighting_of(configure(labels, None, *CLASSIFIER, "--class-weights", labels / "weights"))
    assert "labels: 1 0.5 (n=9), 0 5 (n=1)\n" in log.text


def test_labels_are_counted_in_the_data(labels, log):
    (labels / "label/dict.txt").write_text("1 1\n0 1\n")
    cfg = configure(labels, None, *CLASSIFIER, *INVERSE)
    assert weighting_of(cfg).class_weight.tolist() == pytest.approx([5 / 9, 5])
    assert "labels: 1 0.5556 (n=9), 0 5 (n=1)\n" in log.text
    (labels / "label/train").unlink()
    with pytest.raises(FileNotFoundError, match="label/train"):
        weighting_of(cfg)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"class_counts": "dictionary"}, "--class-counts dictionary does nothing without --class-weight-scheme"),
        ({"smoothing_prior": "unigram"}, "--smoothing-prior does nothing without smoothing"),
        ({"class_weight_param": 0.5}, "add --class-weight-scheme"),
    ],
)
def test_an_option_that_can_do_nothing_stops(flags, message):
    with pytest.raises(ValueError, match=message):
        Weighting(LabelSmoothedXentWConfig(**flags), task=None)


def test_targets_that_a_subclass_makes_are_not_guessed(joined):
    class Shifted(BaseWrapperDataset):
        def __getitem__(self, index):
            return self.dataset[index] | {"target": self.dataset[index]["target"] + 1}

    class Task(tasks.translation.TranslationTask):
        def load_dataset(self, split, **options):
            super().load_dataset(split, **options)
            self.datasets[split] = Shifted(self.datasets[split])

    task = Task.setup_task(configure(joined / "pairs", "translation").task)
    with pytest.raises(ValueError, match=r"cannot count the training targets of Task: .* Shifted"):
        Weighting(LabelSmoothedXentWConfig(class_weight_scheme="inverse"), task)


def test_a_round_robin_counts_in_the_dictionary_of_its_targets(joined, tmp_path):
    folder = shutil.copytree(joined / "pairs", tmp_path / "pairs")
    with (folder / "dict.de.txt").open("a") as file:
        file.write("only_german 1\n")
    cfg = configure(folder, "round_robin", *INVERSE)
    with pytest.raises(ValueError, match="one joined dictionary"):
        weighting_of(cfg)
    cfg.task.lang_pairs = "de-en,fr-en"
    task = tasks.setup_task(cfg.task)
    assert len(weighting_of(cfg, task).class_weight) == len(task.dicts["en"]) == len(task.dicts["de"]) - 1


def test_the_counts_travel_in_the_state_of_the_task(joined):
    cfg = configure(joined / "pairs", "translation", *INVERSE)
    trained = tasks.setup_task(cfg.task)
    digest = weighting_of(cfg, trained).digest
    cfg.task.data = str(joined / "pairs2")
    restored = tasks.setup_task(cfg.task)
    restored.load_state_dict(trained.state_dict())
    assert weighting_of(cfg, restored).digest == digest
    assert weighting_of(cfg).digest != digest


@pytest.mark.host
@pytest.mark.slow
def test_a_resume_and_a_validation_beside_other_data_have_the_weights_of_the_run(joined, tmp_path):
    path, model = tmp_path / "checkpoint_last.pt", flags_of("translation")
    train(joined / "pairs", tmp_path, *INVERSE, "--max-update", 1, model=model)
    resumed = train(joined / "pairs", tmp_path, *INVERSE, "--max-update", 2, "--seed", 2, model=model)
    assert "changed since" not in resumed.output
    other = shutil.copytree(joined / "pairs", tmp_path / "other", ignore=shutil.ignore_patterns("train1*"))
    flags = "--task translation --cpu --batch-size 8 --log-format json --num-workers 0".split()
    validated = run("fairseq-validate", other, "--path", path, *flags)
    assert validated.series("valid_loss", "valid") == resumed.series("valid_loss", "valid")[-1:]

    # A new run that loads this model with its own task, as a teacher or a start, counts its own data.
    cfg = configure(other, "translation", *INVERSE)
    task = tasks.setup_task(cfg.task)
    checkpoint_utils.load_model_ensemble([str(path)], task=task)
    state = torch.load(path, weights_only=False)
    assert weighting_of(cfg, task).digest != Record.of(state).weights_digest


@pytest.mark.slow
def test_a_hydra_config_without_the_key_counts_the_data(data, tmp_path):
    config = yaml.safe_load((CONFIGS / "translation.yaml").read_text())
    del config["criterion"]["class_counts"]
    config["criterion"] |= {"class_weight_scheme": "inverse"}
    (tmp_path / "own").mkdir()
    (tmp_path / "own/old.yaml").write_text("# @package _global_\n" + yaml.safe_dump(config, sort_keys=False))
    flags = ["--config-dir", "own", "--config-name", "old", "criterion.corpus_weights='train=2'", *SMALL_MODEL]
    output = run("fairseq-hydra-train", *flags, cwd=launch_folder(tmp_path, data)).output
    assert "the targets counted in train" in output
    assert "nll_loss_train" in output
