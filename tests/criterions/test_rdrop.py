import copy

import pytest
import torch
from fairseq.criterions import CRITERION_REGISTRY

import xentw
from tests.support.building import LANGUAGE_MODEL, LSTM, MASKED_LM, assert_same_step, build, criterion_for, logged, step
from tests.support.commands import run
from tests.support.manual import commands_with
from tests.support.sweeps import SMALL_MODEL, launch_folder, validations
from tests.support.training import COMMON, TRANSFORMER, train
from xentw.criterions.named_terms import (
    LabelSmoothedXentWWithRDropConfig,
    LabelSmoothedXentWWithRDropCriterion,
)

RDROP, UPSTREAM = "label_smoothed_xent_w_with_rdrop", "label_smoothed_cross_entropy_with_rdrop"
needs_upstream = pytest.mark.skipif(UPSTREAM not in CRITERION_REGISTRY, reason="fairseq 0.12.2 has no R-Drop")
DROPOUT = ["--dropout", "0.3"]
HARDLY_ANY_DROPOUT = ["--dropout", "1e-12"]  # none at all is refused


def rdrop(task, **flags):
    flags = {"sentence_avg": False, "label_smoothing": 0.1, "smoothing_convention": "fairseq"} | flags
    return LabelSmoothedXentWWithRDropCriterion(LabelSmoothedXentWWithRDropConfig(_name=RDROP, **flags), task)


def two_passes(model, sample, masked_only=False):
    """The log-probabilities of each sentence's two copies."""
    doubled = {key: value.repeat_interleave(2, 0) for key, value in sample["net_input"].items()}
    kept = sample["target"].repeat_interleave(2, 0) != 1
    output = model(**doubled, **{"masked_tokens": kept} if masked_only else {})
    scores = model.get_normalized_probs(output, log_probs=True)
    if masked_only:
        scores = scores.new_zeros(*kept.shape, scores.shape[-1]).index_put((kept,), scores)
    return scores[0::2], scores[1::2]


@needs_upstream
@pytest.mark.slow
def test_without_dropout_a_run_logs_upstreams_losses(data, tmp_path):
    flags = ["--max-update", "8", "--label-smoothing", "0.1", "--rdrop-alpha", "5", "--no-save", *HARDLY_ANY_DROPOUT]
    upstream = train(data, tmp_path, *flags, criterion=UPSTREAM)
    ours = train(data, tmp_path, *flags, "--smoothing-convention", "fairseq", criterion=RDROP)
    assert len(ours.series("loss")) == 8
    for key, tag in (
        ("loss", "train_inner"),
        ("gnorm", "train_inner"),
        ("wpb", "train_inner"),
        ("valid_loss", "valid"),
    ):
        assert ours.series(key, tag) == pytest.approx(upstream.series(key, tag), abs=0.0011)
    # Upstream adds up both passes' nll, which squares its perplexity.
    assert ours.series("nll_loss") == pytest.approx([nll / 2 for nll in upstream.series("nll_loss")], abs=0.0011)


@needs_upstream
def test_with_dropout_the_same_two_passes_give_upstreams_loss_and_gradient(data):
    built = build(data, *DROPOUT, "--criterion", UPSTREAM, "--rdrop-alpha", "5")

    def upstream(model, sample):
        return built.stock(model, sample, net_output=(torch.cat(two_passes(model, sample)), {}))

    criterion = rdrop(built.task, rdrop_alpha=5)
    found, expected = (step(each, built.model, built.sample) for each in (criterion, upstream))
    assert_same_step(found, expected)
    ours, theirs = logged(criterion, [found.logging_output]), logged(built.stock, [expected.logging_output])
    assert ours["rdrop_kl_loss"] == pytest.approx(theirs["rdrop_kl_loss"], abs=0.001)
    assert ours["rdrop_kl_loss"] > 0.05
    assert ours["loss"] == pytest.approx(ours["xent_loss"] + 5 * ours["rdrop_kl_loss"], abs=0.004)
    assert ours["nll_loss"] == pytest.approx(theirs["nll_loss"] / 2, abs=0.001)


@pytest.mark.parametrize("fuse", ["auto", "off"])
@pytest.mark.parametrize(
    "model",
    [TRANSFORMER, LSTM, LANGUAGE_MODEL, MASKED_LM],
    ids=["transformer", "lstm", "language model", "masked language model"],
)
def test_a_weighted_step_equals_the_function_on_two_passes(data, monolingual_data, model, fuse):
    built = build(data if model in (TRANSFORMER, LSTM) else monolingual_data, *DROPOUT, model=model)
    sample = built.sample | {"position_weight": torch.rand(built.sample["target"].shape)}
    criterion = rdrop(built.task, rdrop_alpha=3, fuse_projection=fuse, class_weight_scheme="inverse_sqrt")

    def by_hand(_, sample):
        options = {"weight": criterion.xentw.weighting.class_weight, "position_weight": sample["position_weight"]}
        options |= {"ignore_index": 1}
        options |= {"label_smoothing": 0.1, "convention": "fairseq", "reduction": "sum", "backend": "reference"}
        passes = two_passes(built.model, sample, model is MASKED_LM)
        return xentw.rdrop_loss(*passes, sample["target"], alpha=3, dim=-1, **options), None, None

    before = copy.deepcopy(sample)
    found = step(criterion, built.model, sample)
    torch.testing.assert_close(sample, before)
    assert_same_step(found, step(by_hand, built.model, sample))
    assert found.logging_output["rdrop_kl_loss"] > 0
    assert found.logging_output["sample_size"] == (sample["target"] != 1).sum()


@pytest.mark.parametrize(
    ("training", "alpha", "copies", "factor"), [(True, 1, 2, 2), (False, 1, 1, 2), (True, 0, 1, 1)]
)
def test_the_model_is_called_once_and_the_reports_are_a_plain_runs(data, training, alpha, copies, factor):
    built, sizes = build(data, *HARDLY_ANY_DROPOUT), []
    built.model.train(training)
    plain = criterion_for(built.task, report_accuracy=True)
    expected = logged(plain, [plain(built.model, built.sample).logging_output])
    built.model.encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    criterion = rdrop(built.task, rdrop_alpha=alpha, report_accuracy=True)
    found = logged(criterion, [criterion(built.model, built.sample).logging_output])
    assert sizes == [copies * len(built.sample["target"])]
    assert {key: found[key] for key in expected} == pytest.approx(
        expected | {"loss": factor * expected["loss"]}, abs=0.002
    )


def test_a_negative_alpha_and_a_task_that_runs_the_model_are_refused(data):
    built = build(data)
    with pytest.raises(ValueError, match="--rdrop-alpha must be"):
        rdrop(built.task, rdrop_alpha=-1)
    with pytest.raises(RuntimeError, match="runs the model itself"):
        rdrop(built.task).compute_loss(built.model, built.model(**built.sample["net_input"]), built.sample)


@pytest.mark.parametrize("fuse", ["auto", "off"])
def test_a_model_without_dropout_is_refused_unless_it_has_other_noise(data, fuse):
    built = build(data)
    with pytest.raises(RuntimeError, match="the model has no dropout: set --dropout"):
        rdrop(built.task, fuse_projection=fuse)(built.model, built.sample)
    assert rdrop(built.task).eval()(built.model.eval(), built.sample).loss > 0
    built.model.train().encoder.embed_tokens.register_forward_hook(
        lambda _, __, output: output + torch.randn_like(output)
    )
    assert rdrop(built.task, fuse_projection=fuse)(built.model, built.sample).logging_output["rdrop_kl_loss"] > 0


def test_wav2vecs_list_of_sentences_is_doubled(data):
    """Its dataset leaves `prev_output_tokens` a list of sentences, which its decoder pads."""
    built = build(data, *DROPOUT)
    expected = step(rdrop(built.task), built.model, built.sample)

    def pad(_, arguments, keywords):
        return arguments, keywords | {"prev_output_tokens": torch.stack(keywords["prev_output_tokens"])}

    built.model.register_forward_pre_hook(pad, with_kwargs=True)
    built.sample["net_input"]["prev_output_tokens"] = list(built.sample["net_input"]["prev_output_tokens"])
    assert_same_step(step(rdrop(built.task), built.model, built.sample), expected)


@pytest.mark.slow
def test_the_manuals_commands_run_with_a_tiny_model(data, tmp_path):
    launch_folder(tmp_path, data)
    tiny = [*TRANSFORMER, *COMMON, "--max-update", "1", "--dropout", "0.1"]
    (by_flags,) = commands_with("terms.md", "--rdrop-alpha 1 --label-smoothing", tiny)
    assert run(*by_flags, cwd=tmp_path).series("rdrop_kl_loss")[0] > 0
    (by_config,) = commands_with("terms.md", "--config-name rdrop")
    run(*by_config, *SMALL_MODEL, "hydra.run.dir=job", cwd=tmp_path)
    first, second = validations(tmp_path / "job", "xent_loss")
    assert second < first
