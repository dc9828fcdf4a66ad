"""The criterion's flags and metrics, on a model that returns given logits."""

import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.data import Dictionary
from fairseq.models import BaseFairseqModel, FairseqDecoder

from tests.support.building import criterion_for as criterion_from_flags
from tests.support.building import logged
from tests.support.oracle import assert_near, expected_loss
from xentw.utils import median_perplexity

P = torch.tensor([0.1, 0.2, 0.3, 0.4]).log()
PAD = 1


class Echo(BaseFairseqModel):
    def __init__(self):
        super().__init__()
        self.decoder = FairseqDecoder(None)

    def forward(self, logits):
        return logits, None


def criterion_for(task, **flags):
    """These tasks have no data, so whatever needs counts takes the dictionary's."""
    if flags.keys() & {"class_weight_scheme", "report_frequency_bands"}:
        flags["class_counts"] = "dictionary"
    return criterion_from_flags(task, **flags)


def task_with(**counts):
    dictionary = Dictionary()
    for token, count in counts.items():
        dictionary.add_symbol(token, count)
    return SimpleNamespace(target_dictionary=dictionary)


SPECIALS, WORDS = task_with(), task_with(a=900, b=300, c=90, d=30, e=9, f=3)


def call(criterion, logits, target, reduce=True, **extras):
    target = torch.as_tensor(target)
    sample = {"net_input": {"logits": logits}, "target": target, "ntokens": int((target != PAD).sum())}
    return criterion(Echo(), sample | extras, reduce)


@pytest.fixture
def batch():
    torch.manual_seed(0)
    target = torch.randint(4, 10, (7, 6))
    target[torch.arange(6) >= torch.randint(1, 7, (7, 1))] = PAD
    return torch.randn(7, 6, 10) + torch.eye(10)[target], target


def weights_file(tmp_path, text):
    (tmp_path / "weights.txt").write_text(text)
    return str(tmp_path / "weights.txt")


@pytest.mark.parametrize("shape", [(7, 6), (7, 1), (7,)])
def test_every_option_reaches_the_loss(batch, tmp_path, shape):
    position_weight, weight = torch.rand(shape).double(), torch.tensor([1, 1, 1, 1, 0.5, 1, 1, 3, 1, 1])
    flags = {"class_weights": weights_file(tmp_path, "a 0.5\nd 3\n"), "smoothing_convention": "weighted"}
    flags |= {"loss_temperature": 2.0, "focal_gamma": 1.0, "z_loss": 0.1, "normalize_by": "weights"}
    loss, size, output = call(criterion_for(WORDS, **flags), *batch, position_weight=position_weight)
    position_weight = position_weight.view(7, -1)
    shared = {"ignore_index": PAD, "reduction": "sum", "temperature": 2}
    options = {"label_smoothing": 0.1, "convention": "weighted", "focal_gamma": 1, "z_loss": 0.1}
    assert_near(loss, expected_loss(*batch, weight=weight, position_weight=position_weight, **shared, **options))
    assert_near(size, (weight[batch[1]] * position_weight)[batch[1] != PAD].sum())
    assert_near(output["nll_loss"], expected_loss(*batch, **shared))


@pytest.mark.parametrize("prefix", [0, 2])
@pytest.mark.parametrize("sentence_avg", [False, True])
def test_unreduced_losses_are_stocks(batch, prefix, sentence_avg):
    stock = LabelSmoothedCrossEntropyCriterion(WORDS, sentence_avg, 0.1, prefix)
    ours = criterion_for(WORDS, sentence_avg=sentence_avg, ignore_prefix_size=prefix)
    (found, size, output), (expected, _, _) = (call(criterion, *batch, reduce=False) for criterion in (ours, stock))
    assert_near(found, expected)
    assert size == (7 if sentence_avg else (batch[1][:, prefix:] != PAD).sum())
    assert_near(output["loss"], expected.sum())


def test_a_skipped_prefix_is_not_counted():
    criterion = criterion_for(SPECIALS, ignore_prefix_size=1, label_smoothing=0.0)
    _, size, output = call(criterion, torch.zeros(1, 3, 4), [[0, 3, 2]])
    assert size == 2
    assert logged(criterion, [output]) == {"loss": 2, "nll_loss": 2, "ppl": 4}


def test_perplexity_is_neither_smoothed_nor_weighted(tmp_path):
    criterion = criterion_for(SPECIALS, label_smoothing=0.3, class_weights=weights_file(tmp_path, "<unk> 7\n"))
    assert logged(criterion, [call(criterion, P.view(1, 1, 4), [[3]]).logging_output])["ppl"] == 2.5


def test_perplexity_may_be_infinite():
    output = {"loss": 5000 * math.log(2), "nll_loss": 5000 * math.log(2), "ntokens": 1, "sample_size": 1}
    assert logged(criterion_for(SPECIALS), [output])["ppl"] == math.inf


def test_outputs_are_summed_not_averaged():
    outputs = [{"loss": nats, "nll_loss": nats, "ntokens": n, "sample_size": n} for nats, n in ((6.0, 3), (2.0, 5))]
    criterion = criterion_for(SPECIALS)
    assert logged(criterion, outputs)["loss"] == logged(criterion, outputs[:1], outputs[1:])["loss"] == 1.443


REPORTS = {"report_accuracy": True, "report_frequency_bands": True, "report_median_ppl": True}


@pytest.mark.parametrize("normalize_by", ["tokens", "weights"])
def test_metrics_do_not_depend_on_how_a_batch_is_split(batch, normalize_by):
    criterion = criterion_for(WORDS, class_weight_scheme="inverse_sqrt", normalize_by=normalize_by, **REPORTS)
    logits, target = batch
    whole = call(criterion, logits, target).logging_output
    parts = [
        call(criterion, logits[rows], target[rows]).logging_output for rows in (slice(0, 2), slice(2, 7), slice(0, 0))
    ]
    parts.append(call(criterion, logits, torch.full_like(target, PAD)).logging_output)
    for part in parts:
        assert list(part) == list(whole)
        assert [torch.as_tensor(v).shape for v in part.values()] == [torch.as_tensor(v).shape for v in whole.values()]
        assert [type(value) for value in part.values()] == [type(value) for value in whole.values()]
    expected = logged(criterion, [whole])
    assert logged(criterion, parts) == expected
    by_update = logged(criterion, *[[part] for part in parts])
    assert all(by_update[key] == expected[key] for key in expected if key not in ("total", "n_correct"))
    assert logged(criterion, parts[-1:])["loss"] == 0


def test_reports(batch):
    criterion, (logits, target) = criterion_for(WORDS, **REPORTS), batch
    found = logged(criterion, [call(criterion, logits, target).logging_output])
    nll, kept = -logits.log_softmax(-1).gather(-1, target[..., None])[..., 0], target != PAD
    correct = (logits.argmax(-1) == target).double()
    assert found["accuracy"] == pytest.approx(100 * correct[kept].mean().item(), abs=1e-3)
    assert found["median_ppl"] == pytest.approx(float(median_perplexity(nll, kept)), rel=0.01)
    bands = criterion.xentw.weighting.bands[target]
    for index, band in enumerate(["rare", "middle", "frequent"]):
        members = kept & (bands == index)
        assert (f"nll_{band}" in found) == members.any()
        if members.any():
            assert found[f"nll_{band}"] == pytest.approx(nll[members].mean().item() / math.log(2), abs=1e-3)
            assert found[f"accuracy_{band}"] == pytest.approx(100 * correct[members].mean().item(), abs=1e-3)


def test_unk_is_in_no_band_but_counts_in_accuracy():
    criterion, unk = criterion_for(WORDS, **REPORTS), WORDS.target_dictionary.unk()
    output = call(criterion, torch.eye(10)[None, [unk, 4, 4]], [[unk, 4, 9]]).logging_output
    assert output["band_tokens"].sum() == 2
    found = logged(criterion, [output])
    assert (found["accuracy"], found["accuracy_rare"]) == (66.667, 0)


def test_all_reports_of_a_batch_fit_fairseqs_buffer(batch):
    assert len(pickle.dumps(call(criterion_for(WORDS, **REPORTS), *batch).logging_output)) < 16384


def test_an_infinite_loss_stays_in_its_band():
    criterion = criterion_for(WORDS, label_smoothing=0.0, report_frequency_bands=True)
    target, logits = torch.arange(4, 10)[None], torch.zeros(1, 6, 10)
    logits[0, 0, 4] = -math.inf
    found = logged(criterion, [call(criterion, logits, target).logging_output])
    assert (found["nll_frequent"], found["nll_rare"]) == (math.inf, round(math.log2(10), 3))


@pytest.mark.parametrize("report", REPORTS)
def test_a_report_is_the_same_alone(batch, report):
    alone, together = (criterion_for(WORDS, **flags) for flags in ({report: True}, REPORTS))
    found, expected = (logged(criterion, [call(criterion, *batch).logging_output]) for criterion in (alone, together))
    assert len(found) > 3
    assert found.items() < expected.items()


@pytest.mark.parametrize(
    ("nats", "median"),
    [
        ([0, 0, math.inf], 1),
        ([0, 80, math.inf], math.inf),
        ([0, 1, math.nan], math.nan),
        ([1, None, 3, None], (math.e + math.e**3) / 2),
        ([None], math.nan),
    ],
)
def test_the_median_perplexity_at_the_extremes(nats, median):
    """Each sentence has one target with this nll, or none."""
    logits = torch.tensor([[[0, -math.inf, -math.inf, -(value or 0)]] for value in nats])
    logits[..., 0] = (-logits[..., 3].exp()).log1p()
    criterion = criterion_for(SPECIALS, label_smoothing=0.0, report_median_ppl=True)
    output = call(criterion, logits, [[PAD if value is None else 3] for value in nats]).logging_output
    assert logged(criterion, [output])["median_ppl"] == pytest.approx(median, rel=0.015, nan_ok=True)


def test_compute_loss_gives_a_mixture_of_experts_each_positions_loss():
    logits = torch.tensor([0.1, 0.1, 0.2, 0.2, 0.4]).log().expand(2, 2, 5)
    arguments = (Echo(), (logits, None), {"target": torch.tensor([[4, 2], [2, PAD]])})
    criterion = criterion_for(task_with(a=1))
    loss, nll = criterion.compute_loss(*arguments, reduce=False)
    torch.testing.assert_close(loss, torch.tensor([[1.0203], [1.6268], [1.6268], [0]]), atol=1e-4, rtol=0)
    torch.testing.assert_close(nll, torch.tensor([[0.9163], [1.6094], [1.6094], [0]]), atol=1e-4, rtol=0)
    torch.testing.assert_close(criterion.compute_loss(*arguments), (loss.sum(), nll.sum()))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"normalize_by": "weights"}, "--normalize-by"),
        ({"fuse_projection": "on"}, "--fuse-projection on"),
        ({"report_accuracy": True}, "--report-accuracy"),
        ({"report_median_ppl": True}, "--report-median-ppl"),
    ],
)
def test_a_task_that_runs_the_model_stops_for_flags_that_it_bypasses_but_still_validates(batch, flags, named):
    criterion, arguments = criterion_for(WORDS, **flags), (Echo(), (batch[0], None), {"target": batch[1]})
    with pytest.raises(RuntimeError, match=f"this task runs the model itself, so these would do nothing: {named}"):
        criterion.compute_loss(*arguments)
    torch.testing.assert_close(criterion.eval().compute_loss(*arguments), criterion_for(WORDS).compute_loss(*arguments))


def test_counts_stay_exact_past_float32():
    output = {"loss": 1.0, "ntokens": 1, "n_correct": torch.tensor(2**24), "total": torch.tensor(2**24)}
    one = output | {"n_correct": torch.tensor(1), "total": torch.tensor(1)}
    assert logged(criterion_for(SPECIALS), [output, one])["n_correct"] == 2**24 + 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_rounds_neither_weights_nor_logs(tmp_path, dtype):
    file = weights_file(tmp_path, "a 1e-8\nb 1.0003\nc 70000\n")
    criterion = criterion_for(WORDS, class_weights=file, label_smoothing=0.0, normalize_by="weights").to(dtype)
    logits = torch.zeros(1, 3, 10, dtype=dtype)
    losses, size, output = call(criterion, logits, [[4, 5, 6]], reduce=False)
    assert (losses.flatten() / math.log(10)).tolist() == pytest.approx([1e-8, 1.0003, 70000], rel=1e-6)
    assert not criterion.state_dict()
    assert size.dtype == output["loss"].dtype == output["nll_loss"].dtype == torch.float32


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"label_smoothing": -0.1}, r"--label-smoothing must be in \[0, 1\], not -0.1"),
        ({"smoothing_convention": "keras"}, "--smoothing-convention .* not 'keras'"),
        ({"normalize_by": "weights", "sentence_avg": True}, "choose one"),
        ({"normalize_by": "words"}, "--normalize-by .* not 'words'"),
        ({"fuse_projection": "yes"}, "--fuse-projection .* not 'yes'"),
        ({"loss_backend": "gpu"}, "--loss-backend .* not 'gpu'"),
        ({"loss_temperature": 0.0}, "--loss-temperature"),
        ({"focal_gamma": -1.0}, "^--focal-gamma must"),
        ({"ignore_prefix_size": -1}, "--ignore-prefix-size"),
        ({"smoothing_prior": "unigram"}, "needs --smoothing-convention nonpad"),
        ({"class_weight_scheme": "sqrt"}, "sqrt"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(ValueError, match=message):
        criterion_for(WORDS, **flags)


def test_weights_are_not_applied_to_another_languages_dictionary(batch):
    model, sample = Echo(), {"net_input": {"logits": batch[0]}, "target": batch[1], "ntokens": 1}
    model.decoder.dictionary = task_with(u=9, v=8, w=7, x=6, y=5, z=4).target_dictionary
    assert criterion_for(WORDS)(model, sample)[0] > 0
    with pytest.raises(RuntimeError, match="joined dictionary"):
        criterion_for(WORDS, class_weight_scheme="inverse")(model, sample)
