"""A teacher whose ids, labels or task mean something else."""

import socket
from unittest import mock

import pytest
import torch
import transformers

from tests.transformers.models import CLASSES, assert_same, batch_for, build, tokenizer
from tests.transformers.training import trainer_for
from xentw.transformers import model_loss

OTHER_IDS = [0, 1, 2, 3, 5, 4, *range(6, CLASSES)]


def loaded(model, folder, words=None):
    model.save_pretrained(folder)
    if words is not None:
        words.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def make_trainer(student, teacher, folder, **options):
    return trainer_for(student, batch_for("gpt2"), folder, {"teacher": teacher, **options})


@pytest.mark.parametrize(
    ("student", "teacher", "changes", "message"),
    [
        ("gpt2", "bert-masked", {}, "student is a causal language model, but the teacher is a masked language model"),
        ("gpt2", "t5", {}, "the teacher is a sequence-to-sequence model"),
        ("bert-token", "bert-sequence", {}, "the teacher is a classifier of sequences"),
        ("gpt2", "gpt2", {"vocab_size": 2000}, "has 23 tokens and the teacher 2000"),
        ("bert-sequence", "bert-sequence", {"num_labels": 3}, "has 23 labels and the teacher 3"),
    ],
)
def test_it_stops_before_training(student, teacher, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        make_trainer(build(student), build(teacher, **changes), tmp_path)
    with pytest.raises(ValueError, match=message):
        model_loss(build(student), batch_for(student), teacher=build(teacher, **changes))


def test_a_tokenizer_is_found_beside_its_model(tmp_path):
    student = loaded(build("gpt2"), tmp_path / "student", tokenizer())
    teacher = loaded(build("gpt2", seed=1), tmp_path / "teacher", tokenizer(ids=OTHER_IDS))
    message = "differs from the student's in 2 ids: 4 is 'w4' for the student, and 'w5' for the teacher"
    with pytest.raises(ValueError, match=message):
        model_loss(student, batch_for("gpt2"), teacher=teacher)
    with pytest.raises(ValueError, match=message):
        make_trainer(build("gpt2"), teacher, tmp_path, processing_class=tokenizer())
    assert make_trainer(student, teacher, tmp_path, teacher_tokenizer=tokenizer()).evaluate()["eval_distillation_loss"]


def test_tokenizers_that_agree_admit_another_end_token_and_any_padding(tmp_path):
    longer = tokenizer(ids=range(CLASSES + 2))
    teacher = loaded(build("gpt2", eos_token_id=7, vocab_size=2000), tmp_path / "teacher", longer)
    trainer = make_trainer(build("gpt2"), teacher, tmp_path, processing_class=tokenizer())
    assert trainer.evaluate()["eval_distillation_loss"] > 0


def test_no_tokenizer_is_made_up_for_a_folder_without_one(tmp_path, said):
    teacher = loaded(build("gpt2", seed=1), tmp_path / "teacher")
    trainer = make_trainer(build("gpt2"), teacher, tmp_path, processing_class=tokenizer())
    assert trainer.evaluate()["eval_distillation_loss"] > 0
    assert "only the sizes" in said()[0]


def test_a_padding_token_that_the_teacher_cannot_embed(tmp_path):
    words = tokenizer()
    words.add_special_tokens({"pad_token": "[PAD]"})
    options = {"processing_class": words, "teacher_tokenizer": tokenizer()}
    with pytest.raises(ValueError, match=r"teacher\.resize_token_embeddings"):
        make_trainer(build("gpt2", vocab_size=CLASSES + 1), build("gpt2"), tmp_path, **options)


def classifier(names, seed):
    return build("bert-sequence", seed, num_labels=3, id2label=dict(enumerate(names)))


def test_labels_are_matched_by_name():
    batch = {**batch_for("bert-sequence"), "labels": torch.tensor([0, 1, 2, 0])}
    student, teacher = classifier(["bad", "fair", "good"], 0), classifier(["bad", "fair", "good"], 1)
    rotated = classifier(["GOOD", "BAD", "FAIR"], 1)
    for parameter in rotated.classifier.parameters():
        parameter.data = parameter.data.roll(1, 0)
    assert_same(model_loss(student, batch, teacher=rotated), model_loss(student, batch, teacher=teacher))
    with pytest.raises(ValueError, match=r"set teacher\.config\.id2label"):
        model_loss(student, batch, teacher=classifier(["good", "bad", "ugly"], 1))


def test_a_student_cannot_teach_itself():
    model = build("gpt2")
    with pytest.raises(ValueError, match="the teacher is the student itself"):
        model_loss(model, batch_for("gpt2"), teacher=model)


def test_a_teacher_of_zeros_is_refused():
    teacher = transformers.GPT2LMHeadModel(build("gpt2").config)
    for parameter in teacher.parameters():
        parameter.data.zero_()
    with pytest.raises(ValueError, match="all zeros or were never read"):
        model_loss(build("gpt2"), batch_for("gpt2"), teacher=teacher)


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_a_teacher_from_the_hub_is_checked_by_the_cache_alone(has_tokenizer, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--someone--teacher"
    words = tokenizer(ids=OTHER_IDS) if has_tokenizer else None
    teacher = loaded(build("gpt2", seed=1), repository / "snapshots" / ("0" * 40), words)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    teacher.config.name_or_path = "someone/teacher"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    look_up = mock.Mock(side_effect=RuntimeError("no network in tests"))
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    if has_tokenizer:
        with pytest.raises(ValueError, match="differs from the student's in 2 ids"):
            make_trainer(build("gpt2"), teacher, tmp_path, processing_class=tokenizer())
    else:
        make_trainer(build("gpt2"), teacher, tmp_path, processing_class=tokenizer())
    look_up.assert_not_called()
