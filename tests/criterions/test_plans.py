"""`--recompute-logits` and `--gradient-samples`, and the log's line about the plan."""

import copy
import logging
import shutil

import pytest
import torch
from fairseq.nan_detector import NanDetector

import xentw
from tests.criterions.test_rdrop import rdrop
from tests.criterions.test_subclasses import OwnForward, SharpenedInPlace, Surcharge, WithEntropy, make
from tests.support.building import MASKED_LM, assert_same_step, build, criterion_for, step
from tests.support.commands import run
from tests.support.comparing import assert_same_logs, assert_same_parameters, logged
from tests.support.ranks import call_on_ranks, train_on_two_ranks
from tests.support.training import binarise, train, train_arguments
from xentw.criterions import LabelSmoothedXentWCriterion

SAMPLED = ["--gradient-samples", 4]
NEEDS_FUSING = pytest.mark.parametrize(
    ("flags", "named"),
    [({"gradient_samples": 4}, "--gradient-samples"), ({"recompute_logits": True}, "--recompute-logits")],
)


@pytest.fixture(scope="module")
def built(data):
    return build(data, "--dropout", "0.2")


def test_recomputing_gives_stocks_step_and_the_plan_is_logged_once(built, caplog):
    caplog.set_level(logging.INFO, "xentw")
    criterion, expected = criterion_for(built.task, recompute_logits=True), step(built.stock, built.model, built.sample)
    for _ in range(2):
        assert_same_step(step(criterion, built.model, built.sample), expected)
    assert caplog.messages == ['loss from the fused projection, on the cpu backend, by the plan "recompute"']


def test_r_drop_recomputes_too(built):
    recomputing, plain = (rdrop(built.task, recompute_logits=value) for value in (True, False))
    assert_same_step(*(step(criterion, built.model, built.sample) for criterion in (recomputing, plain)))


@pytest.mark.parametrize("kind", ["transformer", "roberta"])
def test_sampling_changes_only_the_gradient_and_with_every_class_not_even_that(built, monolingual_data, kind):
    if kind == "roberta":
        built = build(monolingual_data, model=MASKED_LM)
    exact, few, every = (
        step(criterion_for(built.task, gradient_samples=samples, report_accuracy=True), built.model, built.sample)
        for samples in (None, 2, len(built.task.target_dictionary))
    )
    assert_same_step(every, exact)
    torch.testing.assert_close(few.logging_output, exact.logging_output)
    with pytest.raises(AssertionError):
        assert_same_step(few, exact)


def test_a_stock_subclass_that_leaves_the_logits_alone_is_sampled(built):
    found = step(
        make(Surcharge, LabelSmoothedXentWCriterion, built.task, gradient_samples=4), built.model, built.sample
    )
    expected = step(criterion_for(built.task, gradient_samples=4), built.model, built.sample)
    torch.testing.assert_close(found.gradients, expected.gradients, rtol=0, atol=0)


@NEEDS_FUSING
def test_what_is_not_fused_stops_training_but_validates(data, built, flags, named):
    adaptive = build(data, "--adaptive-softmax-cutoff", "10,20")
    cases = [
        (criterion_for(built.task, fuse_projection="off", **flags), built, "--fuse-projection is off"),
        (criterion_for(adaptive.task, **flags), adaptive, "the model uses adaptive softmax"),
        (make(WithEntropy, LabelSmoothedXentWCriterion, built.task, **flags), built, "the criterion reads the logits"),
        (make(SharpenedInPlace, LabelSmoothedXentWCriterion, built.task, **flags), built, "the criterion reads the"),
    ]
    for criterion, setting, reason in cases:
        with pytest.raises(RuntimeError, match=f"{named} needs the fused projection, but {reason}"):
            criterion(setting.model, setting.sample)
        with torch.no_grad():
            assert criterion.eval()(setting.model, setting.sample).loss.isfinite()


@NEEDS_FUSING
def test_code_that_runs_the_model_itself_stops_training(built, flags, named):
    with pytest.raises(RuntimeError, match=f"OwnForward has a forward of its own, .*{named}"):
        make(OwnForward, LabelSmoothedXentWCriterion, built.task, **flags)(built.model, built.sample)
    net_output = built.model(**built.sample["net_input"])
    with pytest.raises(RuntimeError, match=f"this task runs the model itself, .*{named}"):
        criterion_for(built.task, **flags).compute_loss(built.model, net_output, built.sample)


def test_bad_flags(built):
    with pytest.raises(ValueError, match="--gradient-samples cannot serve R-Drop"):
        rdrop(built.task, gradient_samples=4)
    with pytest.raises(ValueError, match=r"^--gradient-samples must be .* 0"):
        criterion_for(built.task, gradient_samples=0)


def test_fairseq_can_look_for_a_nan_in_a_sampled_run(built, caplog):
    model, criterion = copy.deepcopy(built.model), criterion_for(built.task, gradient_samples=4)
    before = step(criterion, built.model, built.sample)
    model.decoder.output_projection.weight.data[5] = torch.nan
    with NanDetector(model, backward=False):
        loss = criterion(model, built.sample).loss
    assert loss.isnan()  # outside the block, which swallows errors
    assert "NaN detected in output of decoder.output_projection" in caplog.text
    torch.testing.assert_close(step(criterion, built.model, built.sample), before, rtol=0, atol=0)


def test_sampling_moves_neither_dropout_nor_validation(data, tmp_path):
    """At a learning rate of 0 the model stays as it is, so each update's loss shows that update's masks."""
    flags = ["--dropout", 0.3, "--lr", 0, "--max-update", 6, "--label-smoothing", 0.1, "--no-save"]
    exact, sampled = train(data, tmp_path, *flags), train(data, tmp_path, *flags, *SAMPLED)
    assert sampled.output.count('by the plan "sample"') == 1
    assert len(sampled.series("loss")) == 6
    assert sampled.series("loss") == exact.series("loss")
    assert sampled.series("gnorm") != exact.series("gnorm")
    assert logged(sampled, "valid") == logged(exact, "valid")


@pytest.mark.slow
def test_a_resumed_sampled_run_equals_the_unbroken_one(data, tmp_path):
    flags = [*SAMPLED, "--dropout", 0.3, "--update-freq", 2, "--save-interval-updates", 3, "--max-update", 6]
    unbroken = train(data, tmp_path / "unbroken", *flags)
    (tmp_path / "resumed").mkdir()
    shutil.copy(tmp_path / "unbroken/checkpoint_1_3.pt", tmp_path / "resumed/checkpoint_last.pt")
    resumed = train(data, tmp_path / "resumed", *flags)
    assert_same_logs(logged(resumed), logged(unbroken)[3:])
    assert_same_parameters(tmp_path / "resumed", tmp_path / "unbroken")


def sampled_gradients_from_one_seed(_rank):
    """Eager, and then in one compiled graph."""

    def loss(hidden, weight):
        return xentw.cross_entropy(xentw.Projection(hidden, weight), torch.arange(16), gradient_samples=2)

    gradients = []
    for function in (loss, torch.compile(loss, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        weight = torch.randn(200, 4, requires_grad=True)
        function(torch.randn(16, 4), weight).backward()
        gradients.append(weight.grad.tolist())
    return gradients


def test_ranks_that_share_a_seed_draw_other_classes():
    first, second = call_on_ranks(sampled_gradients_from_one_seed)
    assert first[0] != second[0]
    assert first[1] != second[1]


@pytest.mark.slow
def test_two_ranks_draw_independently(tmp_path):
    """Every batch is the same. So two ranks make one rank's update, unless they draw different classes."""
    for split in ("train", "valid", "test"):
        for language in ("src", "tgt"):
            (tmp_path / f"{split}.{language}").write_text((" ".join(f"w{index}" for index in range(20)) + "\n") * 16)
    data = binarise(tmp_path, tmp_path / "data")
    flags = ["--max-update", 1, "--optimizer", "sgd", "--lr", 1]
    for name, samples in (("every", 1000), ("few", 4)):
        train(data, tmp_path / name / "one", *flags, "--gradient-samples", samples)
        train_on_two_ranks(data, tmp_path / name / "two", *flags, "--gradient-samples", samples)
    assert_same_parameters(tmp_path / "every/two", tmp_path / "every/one", atol=1e-5)
    with pytest.raises(AssertionError, match="Tensor-likes are not close"):
        assert_same_parameters(tmp_path / "few/two", tmp_path / "few/one", atol=1e-3)


@pytest.mark.xla
def test_a_tpu_refuses_sampling_before_the_first_update(data, tmp_path):
    arguments = ["--tpu" if each == "--cpu" else each for each in train_arguments(data, tmp_path, *SAMPLED)]
    result = run("fairseq-train", *arguments, "--max-update", 1, check=False)
    assert result.returncode
    assert "--gradient-samples is not possible with --tpu" in result.output
    assert not result.records("train_inner")
