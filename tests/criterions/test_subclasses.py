"""A criterion of one's own: one that overrides `evaluate`, and one that was written for the stock criterion."""

import copy
import dataclasses
import doctest
import inspect
import math
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.criterions import label_smoothed_cross_entropy as stock_module
from fairseq.criterions import label_smoothed_cross_entropy_with_alignment as alignment_module
from fairseq.logging import metrics
from omegaconf import OmegaConf

import xentw.criterions
from tests.support.building import MASKED_LM, assert_same_step, build, criterion_for, logged, numbers, step
from tests.support.training import train
from xentw.criterions import LabelSmoothedXentWConfig, LabelSmoothedXentWCriterion, flag
from xentw.criterions.token_loss import LabelSmoothedXentWWithTermsConfig

Stock, Ours = stock_module.LabelSmoothedCrossEntropyCriterion, LabelSmoothedXentWCriterion
OWN_TERM = Path(__file__).parents[1] / "support/own_term"
FUSED = "loss from the fused projection"
PAD = 1


@pytest.fixture(scope="module")
def built(data):
    return build(data)


def make(methods, base, task, config=LabelSmoothedXentWConfig, **flags):
    """Build, as fairseq does, a subclass of `base` with the methods of the class `methods`."""
    settings = {"sentence_avg": False, "label_smoothing": 0.1, "smoothing_convention": "fairseq"} | flags
    known = {key: value for key, value in settings.items() if hasattr(config, key)}
    registered = type(methods.__name__, (methods, base), {"__dataclass": config})  # as `register_criterion` leaves it
    return registered.build_criterion(OmegaConf.create(dataclasses.asdict(config(**known))), task)


class Plain:
    pass


class Surcharge:
    def compute_loss(self, model, net_output, sample, reduce=True):
        loss, nll = super().compute_loss(model, net_output, sample, reduce=reduce)
        return loss + 1000 * (sample["ntokens"] if reduce else 1), nll


class Reweighted:
    def compute_loss(self, model, net_output, sample, reduce=True):
        losses, nll = super().compute_loss(model, net_output, sample, reduce=False)
        return (losses * torch.arange(len(losses))[:, None]).sum(), nll.sum()


class SharpenedInPlace:
    def compute_loss(self, model, net_output, sample, reduce=True):
        net_output[0].mul_(2)
        return super().compute_loss(model, net_output, sample, reduce=reduce)


class OtherTargets:
    def compute_loss(self, model, net_output, sample, reduce=True):
        target = sample["target"].masked_fill(sample["target"] == 4, PAD)
        return super().compute_loss(model, net_output, sample | {"target": target}, reduce=reduce)


class OwnLoss:
    def compute_loss(self, model, net_output, sample, reduce=True):
        lprobs, target = self.get_lprobs_and_target(model, net_output, sample)
        return stock_module.label_smoothed_nll_loss(lprobs, target, 2 * self.eps, self.padding_idx, reduce)


class Flattened:
    def get_lprobs_and_target(self, model, net_output, sample):
        lprobs, target = super().get_lprobs_and_target(model, net_output, sample)
        return (lprobs / 2).log_softmax(-1), target


class EveryThird:
    def get_lprobs_and_target(self, model, net_output, sample):
        lprobs, target = super().get_lprobs_and_target(model, net_output, sample)
        return lprobs[1::3], target[1::3]


class TopTwo:
    def compute_accuracy(self, model, net_output, sample):
        lprobs, target = self.get_lprobs_and_target(model, net_output, sample)
        kept = target != self.padding_idx
        return ((lprobs.topk(2).indices == target[:, None]).any(1) & kept).sum(), kept.sum()


class OwnConstructor:
    def __init__(self, task, sentence_avg, label_smoothing, ignore_prefix_size=0):
        super().__init__(task, sentence_avg, 3 * label_smoothing, ignore_prefix_size, report_accuracy=True)


class SetsEps:
    def forward(self, model, sample, reduce=True):
        self.eps = 0.4
        return super().forward(model, sample, reduce)


class OwnForward:
    def forward(self, model, sample, reduce=True):
        self.cfg = None  # the stock criterion has no such attribute, so a subclass may use the name
        return Stock.forward(self, model, sample, reduce)


class OwnForwardAndLoss(OwnForward, OwnLoss):
    pass


class TrainsOnTheNll:
    def compute_loss(self, model, net_output, sample, reduce=True):
        loss, nll = super().compute_loss(model, net_output, sample, reduce=False)
        return 0.2 * loss.sum() + (nll * torch.linspace(0, 2, len(nll))[:, None]).sum(), nll.sum()


class TrainsOnTheNllOfItsOwnPass(OwnForward, TrainsOnTheNll):
    pass


class AddsUpTwoPasses:
    def forward(self, model, sample, reduce=True):
        loss, size, log = super().forward(model, sample, reduce)
        more_loss, more_size, more_log = super().forward(model, sample, reduce)
        for key in ("loss", "nll_loss", "ntokens", "nsentences", "sample_size"):
            log[key] = log[key] + more_log[key]
        return loss + more_loss, size + more_size, log


class OwnAttributes:
    def __init__(self, task, sentence_avg, label_smoothing):
        super().__init__(task, sentence_avg, label_smoothing)
        self.register_buffer("class_weight", torch.linspace(1, 2, len(task.target_dictionary)))
        self.cross_entropy = torch.nn.CrossEntropyLoss(self.class_weight, ignore_index=PAD, reduction="sum")
        self.weighting, self.teacher, self.run = 0.5, "its own", 3

    def score(self, logits, target):
        return self.weighting * self.cross_entropy(logits.flatten(0, 1), target.flatten())

    def report(self):
        return {}

    def compute_loss(self, model, net_output, sample, reduce=True):
        loss, nll = super().compute_loss(model, net_output, sample, reduce=reduce)
        return loss + self.score(net_output[0], sample["target"]), nll


class LogsItsOwnCtcLoss:
    def forward(self, model, sample, reduce=True):
        loss, size, log = super().forward(model, sample, reduce)
        return loss, size, log | {"ctc_loss": 7.0}

    @classmethod
    def reduce_metrics(cls, logging_outputs):
        super().reduce_metrics(logging_outputs)
        metrics.log_scalar("ctc_loss", sum(log["ctc_loss"] for log in logging_outputs))


@dataclasses.dataclass
class StockConfigWithOurNames(stock_module.LabelSmoothedCrossEntropyCriterionConfig):
    z_loss: float = 0.1
    focal_gamma: float = 2.0
    ctc_weight: float = 0.3
    teacher: str = "no file"


STOCK_STYLES = [
    *(Surcharge, Reweighted, SharpenedInPlace, OtherTargets, OwnLoss, Flattened, EveryThird, TopTwo, OwnConstructor),
    *(SetsEps, OwnForward, OwnForwardAndLoss, TrainsOnTheNll, TrainsOnTheNllOfItsOwnPass, AddsUpTwoPasses),
    *(OwnAttributes, LogsItsOwnCtcLoss),
]


@pytest.mark.parametrize(
    ("config", "prefix"), [(StockConfigWithOurNames, 0), (StockConfigWithOurNames, 1), (LabelSmoothedXentWConfig, 0)]
)
@pytest.mark.parametrize("methods", STOCK_STYLES)
def test_a_stock_subclass_gives_the_same_step_and_log_on_either_base(built, methods, config, prefix):
    accuracy = methods is not OwnAttributes or config is not LabelSmoothedXentWConfig  # which it does not pass on
    flags = {"report_accuracy": accuracy, "ignore_prefix_size": prefix}
    ours, stock = (make(methods, base, built.task, config, **flags) for base in (Ours, Stock))
    found, expected = (step(criterion, built.model, built.sample) for criterion in (ours, stock))
    assert_same_step(found, expected)
    assert numbers(found.logging_output) == pytest.approx(numbers(expected.logging_output), rel=1e-5)
    assert logged(ours, [found.logging_output]) == pytest.approx(logged(stock, [expected.logging_output]), rel=1e-3)


def test_a_stock_subclass_whose_field_is_also_our_flag_stops_by_name(built):
    @dataclasses.dataclass
    class Ambiguous(LabelSmoothedXentWConfig):
        z_loss: float = 0.1

    @dataclasses.dataclass
    class OtherDefault(LabelSmoothedXentWConfig):
        z_loss: float = flag(0.1, "as xentw's")

    with pytest.raises(ValueError, match=r"Ambiguous\.z_loss is also one of xentw's flags"):
        make(Surcharge, Ours, built.task, Ambiguous)
    assert make(Surcharge, Ours, built.task, OtherDefault).cross_entropy.z_loss == 0.1


def test_a_stock_subclass_may_offer_r_drop(data):
    built = build(data, "--dropout", "0.3")
    ported = make(Surcharge, Ours, built.task, LabelSmoothedXentWWithTermsConfig, rdrop_alpha=2.0)
    plain = make(Plain, Ours, built.task, LabelSmoothedXentWWithTermsConfig, rdrop_alpha=2.0)
    found, expected = (step(criterion, built.model, built.sample) for criterion in (ported, plain))
    surcharged = expected.loss + 2 * 1000 * built.sample["ntokens"]  # once a pass
    assert_same_step(found, expected._replace(loss=surcharged))
    assert numbers(found.logging_output) == pytest.approx(
        numbers(expected.logging_output | {"loss": surcharged}), rel=1e-5
    )


def test_an_overridden_compute_loss_is_trained_and_logged_and_stays_fused(built, log):
    plain, raised = criterion_for(built.task), make(Surcharge, Ours, built.task)
    before, after = (criterion(built.model, built.sample) for criterion in (plain, raised))
    assert after.loss.item() == pytest.approx(before.loss.item() + 1000 * built.sample["ntokens"])
    before_bits, after_bits = (logged(plain, [each.logging_output])["loss"] for each in (before, after))
    assert after_bits - before_bits == pytest.approx(1000 / math.log(2), abs=0.002)
    assert [line.startswith(FUSED) for line in log.messages] == [True, True]
    unreduced = raised(built.model, built.sample, reduce=False).loss
    torch.testing.assert_close(unreduced, plain(built.model, built.sample, reduce=False).loss + 1000)


@pytest.mark.parametrize("methods", [Surcharge, Flattened, OwnConstructor, OwnForward])
def test_class_weights_reach_a_stock_subclass(built, methods, tmp_path):
    (tmp_path / "weights.txt").write_text("".join(f"{token} 2\n" for token in built.task.target_dictionary.symbols))
    plain = make(methods, Ours, built.task)
    weighted = make(methods, Ours, built.task, class_weights=str(tmp_path / "weights.txt"))
    once, twice = (step(criterion, built.model, built.sample).gradients for criterion in (plain, weighted))
    name = "decoder.output_projection.weight"
    torch.testing.assert_close(twice[name], 2 * once[name])


def test_a_stock_subclass_sees_all_of_robertas_positions(monolingual_data):
    built = build(monolingual_data, model=MASKED_LM)
    found, expected = (step(make(OwnLoss, base, built.task), built.model, built.sample) for base in (Ours, Stock))
    assert_same_step(found, expected)


@pytest.mark.host
def test_fairseqs_own_subclass_works_with_its_base_class_changed_and_its_config_kept(built):
    original = alignment_module.LabelSmoothedCrossEntropyCriterionWithAlignment
    source = inspect.getsource(original)
    names = vars(alignment_module) | {Stock.__name__: Ours}
    exec(source[source.index("class ") :], names)
    cfg = Namespace(sentence_avg=False, label_smoothing=0.1, alignment_lambda=2.0)
    ours, stock = (each.build_criterion(cfg, built.task) for each in (names[original.__name__], original))
    sample = built.sample | {"alignments": torch.tensor([[-1, 0]]), "align_weights": torch.ones(1)}
    found, expected = (step(criterion, built.model, sample) for criterion in (ours, stock))
    assert isinstance(ours, Ours)
    assert_same_step(found, expected)
    assert logged(ours, [found.logging_output]) == logged(stock, [expected.logging_output])


@pytest.mark.host
def test_the_stock_config_and_the_stock_constructor_give_stocks_loss(built):
    config = stock_module.LabelSmoothedCrossEntropyCriterionConfig
    expected = step(built.stock, built.model, built.sample)
    by_hand = Ours(built.task, sentence_avg=False, label_smoothing=0.1)
    for criterion in (make(OwnForward, Ours, built.task, config), by_hand):
        assert_same_step(step(criterion, built.model, built.sample), expected)


@pytest.mark.parametrize("methods", [Surcharge, OwnForward])
def test_a_loaded_model_gets_its_temperature_once(built, tmp_path, methods):
    flags = {"loss_temperature": 2.0, "loss_softcap": 1.0}
    cfg = OmegaConf.create({"model": built.cfg.model, "criterion": flags}, flags={"allow_objects": True})
    state = {"cfg": cfg, "model": built.model.state_dict()}
    (tmp_path / "model.pt").touch()
    (loaded,), _ = checkpoint_utils.load_model_ensemble([str(tmp_path / "model.pt")], task=built.task, state=state)
    inputs = built.sample["net_input"]
    torch.testing.assert_close(loaded(**inputs)[0], built.model(**inputs)[0].tanh() / 2)
    criterion = make(methods, Ours, built.task, **flags)
    assert_same_step(*(step(criterion, model, built.sample) for model in (loaded, built.model)))


def test_reduce_metrics_passes_over_what_a_subclass_logs_for_itself(built):
    criterion = criterion_for(built.task)
    output = criterion(built.model, built.sample).logging_output
    with_more = [output | {"words": ["a"], "lengths": torch.ones(size)} for size in (1, 3)]
    assert logged(criterion, with_more) == logged(criterion, [output])


@pytest.mark.parametrize(
    ("methods", "flags", "message"),
    [
        (OwnLoss, {"focal_gamma": 1.0}, "OwnLoss.compute_loss never calls xentw's, .*: --focal-gamma"),
        (OwnLoss, {"smoothing_convention": "torch"}, "--smoothing-convention"),
        (OwnForwardAndLoss, {"class_weight_scheme": "inverse"}, "never calls .*: --class-weight-scheme"),
        (OwnForward, {"report_median_ppl": True}, "has a forward of its own, .*: --report-median-ppl"),
        (OwnLoss, {"ctc_weight": 0.3}, "never calls xentw's, .*: --ctc-weight"),
        (OwnForward, {"rdrop_alpha": 1.0}, "has a forward of its own, .*: --rdrop-alpha"),
        (OwnForward, {"normalize_by": "weights"}, "--normalize-by"),
        (EveryThird, {"report_median_ppl": True}, "changes the number of positions"),
        (
            SharpenedInPlace,
            {"fuse_projection": "on"},
            "--fuse-projection on needs the fused projection, but .* reads the logits",
        ),
    ],
)
def test_a_flag_that_a_subclass_would_bypass_stops_training(built, methods, flags, message):
    with pytest.raises(RuntimeError, match=message):
        make(methods, Ours, built.task, LabelSmoothedXentWWithTermsConfig, **flags)(built.model, built.sample)


@pytest.mark.parametrize("methods", [OwnLoss, OwnForwardAndLoss, EveryThird])
def test_data_weights_that_a_subclass_would_bypass_stop_training(built, methods):
    sample = built.sample | {"position_weight": torch.ones(len(built.sample["target"]))}
    with pytest.raises(RuntimeError, match="would do nothing: --data-weights"):
        make(methods, Ours, built.task)(built.model, sample)


class WithEntropy:
    terms = ("entropy",)

    def evaluate(self, batch):
        outcome, terms = super().evaluate(batch)
        with torch.no_grad():  # a first reader without gradients must not cut off the second
            self.probabilities = batch.model.get_normalized_probs(batch.output.net_output, log_probs=False)
        logits, _ = batch.net_output
        entropy = torch.special.entr(logits.softmax(-1)).sum()
        return outcome._replace(loss=outcome.loss - entropy), terms | {"entropy": entropy}


def test_deferred_logits_become_real_for_a_term_and_the_log_says_so(built, log):
    fused, unfused = (make(WithEntropy, Ours, built.task, fuse_projection=fuse) for fuse in ("auto", "off"))
    for _ in range(2):
        found = step(fused, built.model, built.sample)
    first, second = log.messages
    assert first.startswith(FUSED)
    assert second.startswith("the criterion reads the logits")
    assert_same_step(found, step(unfused, built.model, built.sample))
    torch.testing.assert_close(fused.probabilities, built.model(**built.sample["net_input"])[0].softmax(-1))


def test_deferred_logits_are_computed_under_the_models_autocast(built):
    class WithoutAutocast:
        def evaluate(self, batch):
            with torch.autocast("cpu", enabled=False):
                self.dtype = batch.net_output[0].clone().dtype
            return super().evaluate(batch)

    criterion = make(WithoutAutocast, Ours, built.task)
    with torch.autocast("cpu", torch.bfloat16):
        criterion(copy.deepcopy(built.model), built.sample)
    assert criterion.dtype == torch.bfloat16


def test_the_choices_of_ones_own_flag_are_checked(built):
    @dataclasses.dataclass
    class Config(LabelSmoothedXentWConfig):
        side: str = flag("left", "which side", ("left", "right"))

    registered = type("Sided", (Ours,), {"__dataclass": Config})  # as `register_criterion` leaves it
    with pytest.raises(ValueError, match="--side must be one of left, right, not 'up'"):
        registered(Config(side="up"), built.task)


def test_a_user_dir_adds_a_term_and_a_flag(data, tmp_path):
    flags = ["--user-dir", OWN_TERM, "--activation-weight", 2, "--max-update", 2, "--no-save"]
    result = train(data, tmp_path, *flags, criterion="with_activation_penalty")
    assert FUSED in result.output
    assert "reads the logits" not in result.output
    first, _ = result.records("train_inner")
    assert first["activation_loss"] > 1
    assert first["loss"] == pytest.approx(first["nll_loss"] + 2 * first["activation_loss"], abs=0.003)


def test_the_examples_of_the_public_names_run(built):
    for public in (flag, Ours):
        (example,) = doctest.DocTestFinder(recurse=False).find(public, globs={"__name__": __name__})
        assert doctest.DocTestRunner().run(example, clear_globs=False) == (0, len(example.examples)) != (0, 0)
    penalised = example.globs["WithConfidencePenalty"](LabelSmoothedXentWConfig(), built.task)
    loss, _, output = penalised(built.model, built.sample)
    assert loss.item() == pytest.approx(float(output["nll_loss"] - 0.1 * output["entropy"]))
    assert all(hasattr(xentw.criterions, name) for name in xentw.criterions.__all__)
