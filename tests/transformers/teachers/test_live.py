import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import xentw
from tests.transformers.models import (
    BERT,
    CLASSES,
    TOKENS,
    assert_same,
    batch_for,
    build,
    class_weight,
    outcome,
    padded,
    ragged_examples,
    scored,
    token_weight,
    with_fixed_logits,
)
from tests.transformers.training import one_step, trainer_for
from xentw.transformers import model_loss

SETTINGS = {"distillation_alpha": 0.7, "distillation_temperature": 2.0, "distillation_jsd_beta": 0.2}


def kl(first, second):
    return (first.exp() * (first - second)).sum(-1)


def plain_distillation(name, student, taught, batch, divergence="forward_kl"):
    logits, target, position_weight, _ = scored(name, student, batch)
    ours, theirs = (logits / 2).log_softmax(-1), (taught.detach() / 2).log_softmax(-1)
    mixture = (0.2 * theirs.exp() + 0.8 * ours.exp()).log()
    distance = {
        "forward_kl": kl(theirs, ours),
        "reverse_kl": kl(ours, theirs),
        "jsd": 0.2 * kl(theirs, mixture) + 0.8 * kl(ours, mixture),
    }[divergence]
    losses = 0.3 * F.cross_entropy(logits, target, label_smoothing=0.1, reduction="none") + 0.7 * 4 * distance
    weight = position_weight * class_weight()[target.clamp(min=0)] * (target != -100)
    return losses @ weight / weight.sum()


def prepared(name, rows=4):
    batch = batch_for(name, rows)
    loss = xentw.CrossEntropyLoss(class_weight(), label_smoothing=0.1)
    return build(name), {**batch, "position_weight": token_weight(batch)}, loss


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
@pytest.mark.parametrize(
    ("name", "teachers", "changes", "fused"),
    [
        ("gpt2", "granite", {"hidden_size": 16}, [True, True]),
        ("gemma2", "gpt2", {}, [True, True]),
        ("gpt2", "gemma2", {}, [True, True]),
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
        ("bart-causal", {}, {}, "scores labels that the teacher does not"),
        ("gpt2", {}, {"loss": xentw.CrossEntropyLoss(gradient_samples=4)}, "cannot go with a live teacher"),
        ("gpt2", {}, {"distillation_jsd_beta": 1}, "distillation_jsd_beta"),
        ("gpt2", {}, {"distillation_alpha": 2}, "distillation_alpha"),
    ],
)
def test_a_teacher_that_does_not_fit(name, changes, options, message):
    with pytest.raises(ValueError, match=message):
        model_loss(build(name), batch_for(name), teacher=build("gpt2", **changes), **options)


def test_a_teacher_that_sees_the_labels_is_refused():
    """BartForCausalLM expects labels that are shifted already."""
    with pytest.raises(ValueError, match="scores each label at its own position"):
        model_loss(build("gpt2"), batch_for("gpt2"), teacher=build("bart-causal"))


def test_the_teacher_gets_its_own_columns(tmp_path):
    sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "num_labels": CLASSES}
    config = transformers.DistilBertConfig(**TOKENS, **sizes, dropout=0, attention_dropout=0, seq_classif_dropout=0)
    student, teacher = transformers.DistilBertForSequenceClassification(config), build("bert-sequence")
    _, batch, loss = prepared("bert-sequence")
    pairs = {**batch, "token_type_ids": (torch.arange(6) >= 2).long().expand(4, 6)}
    taught, _, _, _ = scored("bert-sequence", teacher, pairs)
    expected = outcome(student, plain_distillation("bert-sequence", student, taught, batch))
    options = {"loss": loss, "teacher": teacher, **SETTINGS}
    assert_same(one_step(trainer_for(student, pairs, tmp_path, options, gradient_accumulation_steps=2)), expected)


def test_a_model_that_would_refuse_the_others_columns_is_spared_them():
    class Strict(transformers.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels):
            return super().forward(input_ids, attention_mask, labels=labels)

    strict, other = Strict(transformers.BertConfig(**BERT, num_labels=CLASSES)).eval(), build("bert-sequence")
    batch = {**batch_for("bert-sequence"), "token_type_ids": torch.ones(4, 6, dtype=torch.int64)}
    ours = strict(batch["input_ids"], batch["attention_mask"], None).logits.log_softmax(-1)
    theirs = other(**batch).logits.log_softmax(-1)
    assert_same(model_loss(strict, batch, teacher=other, distillation_alpha=1), kl(theirs, ours).mean())
    assert_same(model_loss(other, batch, teacher=strict, distillation_alpha=1), kl(ours, theirs).mean())


@pytest.mark.parametrize("how", ["the base", "the student", "add_adapter"])
def test_the_base_teaches_without_its_adapters(how, tmp_path):
    base, batch, loss = prepared("llama")
    taught, _, _, _ = scored("llama", copy.deepcopy(base), batch)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    if how == "add_adapter":
        base.add_adapter(config)
        student = base
    else:
        student = peft.get_peft_model(base, config)
    for name, parameter in student.named_parameters():
        if "lora_A" in name:
            parameter.requires_grad = False
        if "modules_to_save" in name:
            parameter.data *= 2
    expected = outcome(student, plain_distillation("llama", student, taught, batch))
    options = {"loss": loss, "teacher": student if how == "the student" else base, **SETTINGS}
    assert_same(outcome(student, model_loss(student, batch, **options)), expected)
    assert_same(one_step(trainer_for(student, batch, tmp_path, options, gradient_accumulation_steps=2)), expected)


def test_padded_heads_distil_over_their_shared_classes(tmp_path):
    batch = dict.fromkeys(("input_ids", "labels"), torch.tensor([[1, 0]]))
    student, teacher = with_fixed_logits([1, 0, -1]), with_fixed_logits([0, 2, 1, 5])
    metrics = trainer_for(student, batch, tmp_path, {"teacher": teacher}).evaluate()
    assert metrics["eval_distillation_loss"] == pytest.approx(0.729908, abs=1e-6)

    student, teacher = with_fixed_logits([1, 0, -1, 5]), with_fixed_logits([0, 2, 1])
    metrics = trainer_for(student, batch, tmp_path, {"teacher": teacher}).evaluate()
    assert metrics["eval_distillation_loss"] == pytest.approx(0.729908, abs=1e-6)
    assert metrics["eval_xent_loss"] == pytest.approx(-torch.tensor([1.0, 0, -1, 5]).log_softmax(0)[0].item())


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
def test_a_capped_model_in_bfloat16_learns_nothing_from_its_copy(divergence):
    student = build("gemma2").bfloat16()
    options = {"teacher": copy.deepcopy(student), "distillation_alpha": 1, "distillation_divergence": divergence}
    found = outcome(student, model_loss(student, batch_for("gemma2"), **options))
    assert max(value.abs().max() for value in found.values()) < 1e-6


@pytest.mark.filterwarnings("ignore:.*bias.*:UserWarning")
@pytest.mark.parametrize("changes", [{"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}, {"bias": "all"}])
def test_a_base_that_its_adapters_change_cannot_teach(changes):
    base = build("llama")
    student = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"], **changes))
    with pytest.raises(ValueError, match=r"change the base's own weights.*load a second base"):
        model_loss(student, batch_for("llama"), teacher=base)


def test_a_teacher_may_be_given_by_name(tmp_path):
    student, teacher, batch = build("gpt2"), build("llama", seed=1), batch_for("gpt2")
    teacher.bfloat16().save_pretrained(tmp_path / "teacher")
    expected = outcome(student, model_loss(student, batch, teacher=build("llama", seed=1).bfloat16().float()))
    trainer = trainer_for(
        student, batch, tmp_path, {"teacher": str(tmp_path / "teacher")}, gradient_accumulation_steps=2
    )
    assert_same(one_step(trainer), expected, 1e-4)


def test_a_teacher_keeps_the_examples_of_a_flattened_batch_apart(tmp_path):
    student, teacher, examples = build("llama"), build("llama", seed=1), ragged_examples()
    expected = outcome(student, model_loss(student, padded(examples), teacher=teacher))
    options = {"data_collator": transformers.DataCollatorWithFlattening(), "teacher": teacher}
    assert_same(one_step(trainer_for(student, examples, tmp_path, options, gradient_accumulation_steps=3)), expected)
