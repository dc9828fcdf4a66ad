"""RoBERTa under the task `masked_lm`, where few of a batch's tokens are targets."""

import copy
import logging
import math

import pytest
import torch
from fairseq.models.roberta import RobertaLMHead, RobertaModel

from tests.support.building import MASKED_LM, assert_same_step, build, criterion_for, logged, step

FUSED, UNFUSED = "loss from the fused projection", "loss from logits"


@pytest.fixture(scope="module")
def roberta(monolingual_data):
    built = build(monolingual_data, model=MASKED_LM, stock=["--criterion", "masked_lm"])
    torch.nn.init.normal_(built.model.encoder.lm_head.bias)
    return built


class AllPositions(RobertaModel):
    def forward(self, src_tokens, **unused):
        return super().forward(src_tokens)


@pytest.mark.host
@pytest.mark.parametrize(("fuse", "path"), [("auto", FUSED), ("off", UNFUSED)])
def test_it_is_the_stock_criterion(roberta, caplog, fuse, path):
    criterion = criterion_for(roberta.task, label_smoothing=0.0, fuse_projection=fuse)
    projected = []
    head = roberta.model.encoder.lm_head
    with (
        caplog.at_level(logging.INFO, "xentw"),
        head.dense.register_forward_hook(lambda module, inputs, output: projected.append(len(output))),
    ):
        found, expected = (step(each, roberta.model, roberta.sample) for each in (criterion, roberta.stock))
    assert caplog.messages[0].startswith(path)
    assert_same_step(found, expected)
    targets = expected.logging_output["sample_size"]
    assert projected == [targets, targets]
    assert (
        found.logging_output["sample_size"]
        == targets
        < found.logging_output["ntokens"]
        == expected.logging_output["ntokens"]
    )
    bits = (expected.loss / targets).item() / math.log(2)
    metrics = {"loss": bits, "nll_loss": bits, "ppl": 2**bits}
    assert logged(criterion, [found.logging_output]) == pytest.approx(metrics, rel=1e-3)


@pytest.mark.parametrize("reduce", [True, False])
@pytest.mark.parametrize("fuse", ["on", "off"])
def test_scoring_the_masked_positions_alone_changes_nothing(roberta, fuse, reduce):
    whole = copy.deepcopy(roberta.model)
    whole.__class__ = AllPositions
    sample = roberta.sample | {"position_weight": torch.linspace(0, 2, len(roberta.sample["target"]))}
    flags = {"report_accuracy": True, "report_median_ppl": True, "ignore_prefix_size": 1, "normalize_by": "weights"}
    found = criterion_for(roberta.task, fuse_projection=fuse, **flags)(roberta.model, sample, reduce)
    torch.testing.assert_close(found, criterion_for(roberta.task, **flags)(whole, sample, reduce))


@pytest.mark.parametrize("fuse", ["on", "off"])
def test_a_batch_with_nothing_masked_gives_each_parameter_a_zero_gradient(roberta, fuse):
    sample = roberta.sample | {"target": torch.ones_like(roberta.sample["target"])}
    loss, gradients, output = step(criterion_for(roberta.task, fuse_projection=fuse), roberta.model, sample)
    assert loss == output["sample_size"] == 0
    used = step(roberta.stock, roberta.model, roberta.sample).gradients
    assert not any(gradients[name].any() for name in used if used[name] is not None)


@pytest.mark.parametrize("edit", [lambda logits: logits / 2, lambda logits: logits + torch.arange(logits.shape[-1])])
def test_a_head_edited_in_place_is_not_fused(roberta, monkeypatch, edit):
    original = RobertaLMHead.forward

    def edited(*arguments):
        return edit(original(*arguments))

    edited.__module__ = original.__module__
    monkeypatch.setattr(RobertaLMHead, "forward", edited)
    criterion = criterion_for(roberta.task, label_smoothing=0.0)
    assert_same_step(*(step(each, roberta.model, roberta.sample) for each in (criterion, roberta.stock)))
    with pytest.raises(RuntimeError, match="the model uses the logits"):
        criterion_for(roberta.task, fuse_projection="on")(roberta.model, roberta.sample)
