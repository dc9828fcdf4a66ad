from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F

import xentw
from tests.transformers.models import FAMILIES, assert_same, batch_for, build, outcome, token_weight
from xentw.transformers import model_scores


def plain_scores(logits, labels):
    log_probs = logits.log_softmax(-1)
    chosen = log_probs.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return chosen * (labels != -100), entropy * (labels != -100)


@pytest.mark.parametrize(
    "name", ["gpt2", "gemma2", "granite", "mixtral", "t5", "bart", "bert-masked", "bert-sequence", "lora-on-head"]
)
def test_each_score_belongs_to_its_label(name, said):
    model, batch = build(name), batch_for(name)
    logits, labels = model(**batch).logits, batch["labels"]
    if FAMILIES[name].task == "causal":
        log_probs, entropy = (F.pad(values, (1, 0)) for values in plain_scores(logits[:, :-1], labels[:, 1:]))
    else:
        log_probs, entropy = plain_scores(logits, labels)
    found = model_scores(model, batch, entropy=True)
    assert_same(found.log_probs, log_probs)
    assert_same(found.entropy, entropy)
    weight = token_weight(batch) / labels.numel()
    assert_same(
        outcome(model, (weight * (found.log_probs + 0.3 * found.entropy)).sum()),
        outcome(model, (weight * (log_probs + 0.3 * entropy)).sum()),
    )
    assert model_scores(model, batch).entropy is None
    (message,) = said()
    assert ("is fused" in message) == FAMILIES[name].fused


def test_virtual_tokens_are_left_out():
    model = peft.get_peft_model(build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    batch = batch_for("llama")
    log_probs, _ = plain_scores(model(**batch).logits[:, 1:-1], batch["labels"])
    assert_same(model_scores(model, batch).log_probs, log_probs)


def test_no_labels_give_zeros():
    model, batch = build("gpt2"), batch_for("gpt2")
    batch["labels"].fill_(-100)
    found = model_scores(model, batch).log_probs
    assert torch.equal(found, torch.zeros(4, 6))
    assert not any(value.any() for value in outcome(model, found.sum()).values())


@pytest.mark.parametrize("recompute", [False, True])
def test_the_temperature_follows_the_models_cap(recompute, monkeypatch):
    model, batch = build("gemma2"), batch_for("gemma2")
    logits, labels = model(**batch).logits[:, :-1] / 2, batch["labels"][:, 1:]
    expected = plain_scores(logits, labels)[0] + 0.3 * logits.logsumexp(-1) * (labels != -100)
    spy = mock.Mock(wraps=xentw.token_scores)
    monkeypatch.setattr("xentw.transformers.scores.token_scores", spy)
    found = model_scores(model, batch, temperature=2.0, recompute=recompute)
    assert_same(outcome(model, (found.log_probs + 0.3 * found.logsumexp).mean()), outcome(model, expected.sum() / 24))
    assert spy.call_args.kwargs["recompute"] is recompute
