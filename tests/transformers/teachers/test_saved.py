import pytest
import torch
import torch.nn.functional as F
import transformers

import xentw
from tests.transformers.models import (
    CLASSES,
    assert_same,
    batch_for,
    build,
    outcome,
    padded,
    ragged_examples,
    scored,
    tokenizer,
)
from tests.transformers.training import one_step, taught_by, trainer_for
from xentw.transformers import model_loss, model_top_k


def with_saved(batch, teacher, k, **options):
    top = model_top_k(teacher, batch, k, **options)
    return {**batch, "teacher_classes": top.classes, "teacher_log_probs": top.log_probs}


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
@pytest.mark.parametrize(("name", "teachers"), [("gpt2", "gemma2"), ("t5", "bart"), ("bert-sequence", "bert-sequence")])
def test_with_every_class_it_is_the_live_teacher(name, teachers, divergence):
    student, teacher, batch = build(name), build(teachers, seed=1), batch_for(name)
    settings = {"distillation_divergence": divergence, "distillation_temperature": 2.0}
    expected = outcome(student, model_loss(student, batch, teacher=teacher, **settings))
    found = model_loss(student, with_saved(batch, teacher, CLASSES, temperature=2.0), **settings)
    assert_same(outcome(student, found), expected, 1e-4)  # What is left for the other classes is a rounding error.


def plain_top_k_loss(student, teacher, batch, k):
    logits, target, _, _ = scored("llama", student, batch)
    taught, _, _, _ = scored("llama", teacher, batch)
    theirs, classes = taught.detach().softmax(-1).topk(k)
    ours = logits.softmax(-1).gather(1, classes)
    theirs, ours = (torch.cat([part, 1 - part.sum(1, keepdim=True)], 1) for part in (theirs, ours))
    divergence = (theirs * (theirs / ours).log()).sum(1)[target != -100].mean()
    return (F.cross_entropy(logits, target) + divergence) / 2


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("samples", [None, CLASSES])
def test_the_trainer_pads_the_columns(side, samples, tmp_path):
    student, teacher, examples = build("llama"), build("llama", seed=1), ragged_examples()
    expected = outcome(student, plain_top_k_loss(student, teacher, padded(examples), 4))
    options = {
        "data_collator": transformers.DataCollatorForSeq2Seq(tokenizer(side)),
        "loss": xentw.CrossEntropyLoss(gradient_samples=samples),
    }
    trainer = trainer_for(student, taught_by(teacher, examples, 4), tmp_path, options, gradient_accumulation_steps=3)
    assert_same(one_step(trainer), expected)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected["loss"].item(), rel=1e-5)


def test_a_classifier_has_one_list_an_example(tmp_path):
    student, batch = build("bert-sequence"), batch_for("bert-sequence")
    batch = with_saved(batch, build("bert-sequence", seed=1), 3)
    examples = [{name: value[row].tolist() for name, value in batch.items()} for row in range(4)]
    expected = outcome(student, model_loss(student, batch))
    assert_same(one_step(trainer_for(student, examples, tmp_path, gradient_accumulation_steps=2)), expected)


def test_a_label_without_saved_classes_has_no_divergence():
    student, batch = build("gpt2"), batch_for("gpt2")
    saved = with_saved(batch, build("llama"), 3)
    saved["teacher_log_probs"].fill_(-torch.inf)
    assert_same(outcome(student, model_loss(student, saved)), outcome(student, student(**batch).loss / 2))


def test_the_padding_of_a_teachers_head_is_left_out():
    teacher, batch = build("llama"), batch_for("llama")
    expected = model_top_k(teacher, batch, 4)
    teacher.resize_token_embeddings(64, mean_resizing=False)
    assert_same(model_top_k(teacher, batch, 4, vocabulary_size=CLASSES), expected)


def test_columns_that_do_not_fit():
    student, teacher = build("gpt2"), build("llama")
    batch = with_saved(batch_for("gpt2"), teacher, 3)
    with pytest.raises(ValueError, match="teacher= cannot go with a saved teacher"):
        model_loss(student, batch, teacher=teacher)
    with pytest.raises(ValueError, match="needs both"):
        model_loss(student, {**batch, "teacher_classes": None})
    with pytest.raises(ValueError, match="must have the labels' shape"):
        model_loss(student, {**batch, "teacher_classes": batch["teacher_classes"][:, 1:]})
    with pytest.raises(ValueError, match=r"class"):
        model_loss(student, {**batch, "teacher_classes": batch["teacher_classes"] + CLASSES})
