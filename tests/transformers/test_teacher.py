import peft
import pytest
import torch
import torch.nn.functional as F

import xentw
from tests.transformers.models import (
    assert_same,
    batch_for,
    build,
    class_weight,
    outcome,
    scored,
    token_weight,
)
from tests.transformers.training import one_step, trainer_for
from xentw.transformers import model_loss

SETTINGS = {"distillation_alpha": 0.7, "distillation_temperature": 2.0}


def plain_distillation(name, student, taught, batch, divergence="forward_kl"):
    logits, target, position_weight, _ = scored(name, student, batch)
    ours, theirs = (logits / 2).log_softmax(-1), (taught.detach() / 2).log_softmax(-1)
    pair = (ours, theirs) if divergence == "forward_kl" else (theirs, ours)
    distance = F.kl_div(*pair, log_target=True, reduction="none").sum(-1)
    losses = 0.3 * F.cross_entropy(logits, target, label_smoothing=0.1, reduction="none") + 0.7 * 4 * distance
    weight = position_weight * class_weight()[target.clamp(min=0)] * (target != -100)
    return losses @ weight / weight.sum()


def prepared(name, rows=4):
    batch = batch_for(name, rows)
    loss = xentw.CrossEntropyLoss(class_weight(), label_smoothing=0.1)
    return build(name), {**batch, "position_weight": token_weight(batch)}, loss


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl"])
@pytest.mark.parametrize(
    ("name", "teachers", "changes", "fused"),
    [
        ("gpt2", "granite", {"hidden_size": 16}, [True, True]),
        ("gemma2", "gpt2", {}, [True, True]),
        ("gpt2", "gemma2", {}, [False, True]),
        ("t5", "bart", {}, [True, True]),
        ("bert-sequence", "bert-sequence", {}, [False, False]),
    ],
)
def test_distillation_is_plain_torchs(name, teachers, changes, fused, divergence, said):
    (student, batch, loss), teacher = prepared(name), build(teachers, seed=1, **changes)
    found = model_loss(student, batch, loss, teacher=teacher, distillation_divergence=divergence, **SETTINGS)
    expected = plain_distillation(name, student, scored(teachers, teacher, batch)[0], batch, divergence)
    assert_same(outcome(student, found), outcome(student, expected))
    assert all(parameter.grad is None for parameter in teacher.parameters())
    assert ["is fused" in message for message in said()] == fused


def test_a_teacher_with_more_rows_and_with_dropout():
    student, batch, loss = prepared("llama")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    teacher = peft.get_peft_model(build("llama", seed=1), config).train()
    teacher.get_base_model().model.layers[0].self_attn.attention_dropout = 0.5
    found = model_loss(student, batch, loss, teacher=teacher, **SETTINGS)
    assert all(module.training for module in teacher.modules())
    taught = teacher.eval()(batch["input_ids"], batch["attention_mask"]).logits[:, 2:-1].flatten(0, 1)
    assert_same(outcome(student, found), outcome(student, plain_distillation("llama", student, taught, batch)))


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_the_trainer_distils(bf16, tolerance, tmp_path):
    (student, batch, loss), teacher = prepared("gpt2", 5), build("llama", seed=1)
    expected = outcome(student, plain_distillation("gpt2", student, scored("llama", teacher, batch)[0], batch))
    options = {"loss": loss, "teacher": teacher, **SETTINGS}
    trainer = trainer_for(student, batch, tmp_path, options, gradient_accumulation_steps=3, bf16=bf16)
    assert_same(one_step(trainer), expected, tolerance)
    assert_same(torch.tensor(trainer.evaluate()["eval_loss"]), expected["loss"], tolerance)


@pytest.mark.parametrize(
    ("name", "changes", "options", "message"),
    [
        ("bert-masked", {}, {}, "scores labels that the teacher does not"),
        ("gpt2", {"vocab_size": 30}, {}, "30"),
        ("gpt2", {}, {"distillation_alpha": 2}, "distillation_alpha"),
    ],
)
def test_a_teacher_that_does_not_fit(name, changes, options, message):
    with pytest.raises(ValueError, match=message):
        model_loss(build(name), batch_for(name), teacher=build("gpt2", **changes), **options)
