import math
import shutil
from argparse import Namespace

import pytest
import torch
import torch.nn.functional as F
from fairseq import checkpoint_utils

import xentw.plugin  # noqa: F401
from tests.support import building
from tests.support.classification import CLASSIFIER, write_classification
from tests.support.commands import run
from tests.support.comparing import assert_same_logs, logged
from tests.support.ranks import train_on_two_ranks
from tests.support.training import train
from xentw.criterions.reports.labels import label_counts
from xentw.criterions.sentence_prediction_xent_w import SentencePredictionXentWConfig as Config
from xentw.criterions.sentence_prediction_xent_w import SentencePredictionXentWCriterion as Criterion

OURS = "sentence_prediction_xent_w"
SHORT = ["--batch-size", "100", "--max-epoch", "8", "--validate-interval", "8", "--save-interval", "8"]


def load(save_dir):
    """The trained model, its task, and the whole validation split as one batch."""
    torch.serialization.add_safe_globals([Namespace])  # another test's `with safe_globals` may have removed it
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(save_dir / "checkpoint_last.pt")])
    dataset = task.load_dataset("valid")
    return model.eval(), task, dataset.collater([dataset[index] for index in range(len(dataset))])


def logits_of(model, sample):
    return model(**sample["net_input"], features_only=True, classification_head_name="sentence_classification_head")[0]


@pytest.fixture(
    scope="module",
    params=[("ham", "spam"), pytest.param(("spam", "ham"), marks=pytest.mark.slow)],
    ids=["rare at 1", "rare at 0"],
)
def runs(request, tmp_path_factory):
    """The rare class's index, and for each of two settings the run's log and what `load` returns."""
    root = tmp_path_factory.mktemp("classification")
    data = write_classification(root / "data", labels=request.param)
    results = {}
    for name, flags in (("plain", []), ("weighted", ["--class-weight-scheme", "inverse"])):
        result = train(data, root / name, *SHORT, *flags, criterion=OURS, model=CLASSIFIER)
        results[name] = (result, *load(root / name))
    return request.param.index("spam"), results


def test_weights_raise_the_recall_of_the_rare_class(runs):
    rare, results = runs
    recall = {}
    for name, (_, model, _, sample) in results.items():
        is_rare = sample["target"].view(-1) == rare
        assert is_rare.sum() == 10
        recall[name] = (logits_of(model, sample).argmax(1)[is_rare] == rare).float().mean()
    assert recall == {"plain": 0, "weighted": 1}


def test_logged_accuracy_and_macro_f1(runs):
    """Of 200, the plain model misses the 10 `spam`; the weighted one finds them, and mistakes 30 `ham` for more."""
    for name, accuracy, f1 in (("plain", 95, 380 / 390 / 2), ("weighted", 85, (320 / 350 + 20 / 50) / 2)):
        last = runs[1][name][0].records("valid")[-1]
        assert last["valid_accuracy"] == accuracy
        assert last["valid_macro_f1"] == pytest.approx(100 * f1, abs=1e-3)


def test_validation_logs_each_labels_scores(runs):
    result = runs[1]["weighted"][0]
    last = {key.removeprefix("valid_"): value for key, value in result.records("valid")[-1].items()}
    expected = {"precision_spam": 10 / 40, "recall_spam": 1, "f1_spam": 20 / 50, "precision_ham": 1}
    expected |= {"recall_ham": 160 / 190, "f1_ham": 320 / 350, "balanced_accuracy": (1 + 160 / 190) / 2}
    assert {key: last[key] / 100 for key in expected} == pytest.approx(expected, abs=1e-5)
    assert expected.keys() & result.records("train_inner")[-1].keys() == {"balanced_accuracy"}


@pytest.mark.parametrize("source", ["names", "counts"])
def test_loss_matches_torch(runs, tmp_path, source):
    rare, results = runs
    _, model, task, sample = results["weighted"]
    (tmp_path / "weights.csv").write_text("label,weight\nspam,19\n")
    flags = (
        {"class_weights": str(tmp_path / "weights.csv")} if source == "names" else {"class_weight_scheme": "inverse"}
    )
    cfg = Config(
        label_smoothing=0.2, smoothing_convention="torch", normalize_by="weights", train_subset="train", **flags
    )
    criterion = Criterion(cfg, task)
    weight = torch.tensor([19.0 if index == rare else 1.0 for index in range(2)]) / (1 if source == "names" else 1.9)
    arguments = (logits_of(model, sample), sample["target"].view(-1), weight)

    loss, sample_size, output = criterion(model, sample)
    nll = F.cross_entropy(*arguments[:2]).item() / math.log(2)
    assert building.logged(criterion, [output])["nll_loss"] == pytest.approx(nll, abs=1e-3)
    torch.testing.assert_close(loss / sample_size, F.cross_entropy(*arguments, label_smoothing=0.2))
    position_weight = torch.linspace(0, 2, 200, dtype=torch.float64)[:, None]
    losses, *_ = criterion(model, sample | {"position_weight": position_weight}, reduce=False)
    expected = F.cross_entropy(*arguments, label_smoothing=0.2, reduction="none") * position_weight.view(-1).float()
    torch.testing.assert_close(losses, expected)


def test_scores_pool_batches_and_leave_out_absent_classes(runs):
    """`c` is only ever predicted, `d` never is, and `e` does not occur."""
    batches = [([0, 0, 0, 1], [0, 0, 2, 0]), ([1, 1, 3], [1, 1, 1])]
    outputs = [[label_counts(torch.tensor(true), torch.tensor(guess), 5, "abcde")] for true, guess in batches]
    expected = {"accuracy": 4 / 7, "balanced_accuracy": 4 / 9, "macro_f1": 1 / 3, "loss": 0}
    for name, score in zip("abcd", (2 / 3, 2 / 3, 0, 0), strict=True):
        expected |= {f"{kind}_{name}": score for kind in ("precision", "recall", "f1")}
    found = building.logged(Criterion(Config(), runs[1]["plain"][2]), *outputs)
    assert {key: value / 100 for key, value in found.items()} == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_training_logs_what_the_stock_criterion_logs(tmp_path):
    data = write_classification(tmp_path / "data")
    flags = ["--max-update", "12", "--no-save", "--mha-reg-scale-factor", "0.01", "--ffn-reg-scale-factor", "0.01"]
    keys = ("loss", "mha_reg_loss", "ffn_reg_loss", "accuracy", "gnorm", "wpb", "bsz")
    ours, stock = (
        [
            {key: row[key] for key in keys}
            for row in logged(train(data, tmp_path, *flags, criterion=name, model=CLASSIFIER))
        ]
        for name in (OURS, "sentence_prediction")
    )
    assert_same_logs(ours, stock)


@pytest.mark.host
def test_a_criterion_for_tokens_names_this_one(tmp_path):
    (tmp_path / "wrong.yaml").write_text(
        "# @package _global_\ntask: {_name: sentence_prediction, data: unused, num_classes: 2}\n"
        "criterion: {_name: label_smoothed_xent_w}\nmodel: {_name: roberta}\n"
    )
    by_flags = train(tmp_path, tmp_path, model=CLASSIFIER, check=False)
    by_hydra = run("fairseq-hydra-train", "--config-dir", tmp_path, "--config-name", "wrong", cwd=tmp_path, check=False)
    for result in (by_flags, by_hydra):
        assert result.returncode
        assert f"one label a sentence: use --criterion {OURS}" in result.output


def test_bad_settings(runs, tmp_path, monkeypatch):
    _, model, task, sample = runs[1]["plain"]
    with pytest.raises(ValueError, match="--regression-target"):
        Criterion(Config(regression_target=True), task)
    with pytest.raises(RuntimeError, match="no classification head 'other'"):
        Criterion(Config(classification_head_name="other"), task)(model, sample)
    (tmp_path / "weights").write_text("Spam 19\n")
    with pytest.raises(ValueError, match="Spam"):
        Criterion(Config(class_weights=str(tmp_path / "weights")), task)
    with pytest.raises(FileNotFoundError, match="label/other"):
        Criterion(Config(class_weight_scheme="inverse", train_subset="other"), task)
    monkeypatch.setattr(task, "cfg", Namespace(data=task.cfg.data, num_classes=1))
    with pytest.raises(ValueError, match="has no class, since --num-classes is 1"):
        Criterion(Config(class_weight_scheme="inverse", train_subset="train"), task)


@pytest.mark.slow
def test_two_ranks_resume_a_run_and_log_what_one_rank_logs(tmp_path):
    """The validation split makes three batches, so one rank also gets a dummy."""
    data = write_classification(tmp_path / "data")
    flags = ["--class-weight-scheme", "inverse", "--normalize-by", "weights", "--batch-size", "100"]
    flags += ["--batch-size-valid", "70"]
    options = {"criterion": OURS, "model": CLASSIFIER}
    train(data, tmp_path / "one", *flags, "--update-freq", "2", "--max-epoch", "3", **options)
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    one = train(data, tmp_path / "one", *flags, "--update-freq", "2", "--max-epoch", "5", **options)
    two = train_on_two_ranks(
        data, tmp_path / "two", *flags, "--ddp-backend", "legacy_ddp", "--max-epoch", "5", **options
    )
    assert one.series("epoch", "valid") == [4, 5]
    for key in ("valid_loss", "valid_nll_loss", "valid_accuracy", "valid_macro_f1"):
        assert two.series(key, "valid") == pytest.approx(one.series(key, "valid"), abs=1.1e-3)
