import datasets
import peft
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
from tests.transformers.teachers.test_matching import OTHER_IDS, classifier, loaded
from tests.transformers.training import examples_of, one_step, taught_by, trainer_for
from xentw.transformers import model_loss, model_top_k, teach


def with_saved(batch, teacher, k, **options):
    top = model_top_k(teacher, batch, k, **options)
    return {**batch, "teacher_classes": top.classes, "teacher_log_probs": top.log_probs}


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl", "jsd"])
@pytest.mark.parametrize(("name", "teachers"), [("gpt2", "gemma2"), ("t5", "bart"), ("bert-sequence", "bert-sequence")])
def test_with_every_class_it_is_the_live_teacher(name, teachers, divergence):
    student, teacher, batch = build(name), build(teachers, seed=1), batch_for(name)
    settings = {"distillation_divergence": divergence, "distillation_temperature": 2.0}
    expected = outcome(student, model_loss(student, batch, teacher=teacher, **settings))
    saved = with_saved(batch, teacher, CLASSES, temperature=2.0)
    with pytest.raises(ValueError, match="Columns without teacher_temperature count as saved at 1"):
        model_loss(student, saved, **settings)
    found = model_loss(student, saved | {"teacher_temperature": 2.0}, **settings)
    assert_same(outcome(student, found), expected, 1e-4)  # What is left for the other classes is a rounding error.


def plain_top_k_loss(student, teacher, batch, k):
    logits, target, _, _ = scored("llama", student, batch)
    taught, _, _, _ = scored("llama", teacher, batch)
    theirs, classes = taught.detach().softmax(-1).topk(k)
    ours = logits.softmax(-1).gather(1, classes)
    theirs, ours = (torch.cat([part, 1 - part.sum(1, keepdim=True)], 1) for part in (theirs, ours))
    divergence = (theirs * (theirs / ours).log()).sum(1)[target != -100].mean()
    return (F.cross_entropy(logits, target) + divergence) / 2


@pytest.mark.parametrize(("side", "samples"), [("left", None), ("right", CLASSES)])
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
    assert_same(tuple(model_top_k(teacher, batch, 4, vocabulary_size=CLASSES)), tuple(expected))
    (example,) = teach(ragged_examples(1), teacher, CLASSES, tokenizer=tokenizer())
    assert sorted(example["teacher_classes"][-1]) == list(range(CLASSES))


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


def evaluated(student, data, folder, words=None, **options):
    collator = transformers.DataCollatorForSeq2Seq(words or tokenizer())
    return trainer_for(student, data, folder, {"data_collator": collator, **options}).evaluate()["eval_loss"]


@pytest.mark.parametrize(("name", "teachers"), [("gpt2", "gemma2"), ("t5", "bart"), ("bert-token", "bert-token")])
def test_teach_with_every_class_trains_as_the_live_teacher(name, teachers, tmp_path):
    student, teacher, examples = build(name), build(teachers, seed=1), ragged_examples()
    settings = {"distillation_divergence": "reverse_kl", "distillation_temperature": 2.0}
    expected = outcome(student, model_loss(student, padded(examples), teacher=teacher, **settings))
    data = teach(datasets.Dataset.from_list(examples), teacher, CLASSES, temperature=2.0, batch_size=4)
    options = {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer()), **settings}
    assert_same(one_step(trainer_for(student, data, tmp_path, options, gradient_accumulation_steps=3)), expected)


@pytest.mark.parametrize("name", ["bert-sequence", "whisper"])
def test_teach_takes_other_inputs_and_labels(name, tmp_path):
    student, teacher, batch = build(name), build(name, seed=1), batch_for(name)
    expected = outcome(student, model_loss(student, batch, teacher=teacher))
    data = teach(datasets.Dataset.from_list(examples_of(batch)).with_format("torch"), teacher, CLASSES, batch_size=3)
    assert data.format["type"] == "torch"
    assert_same(one_step(trainer_for(student, data, tmp_path, gradient_accumulation_steps=2)), expected)


def through_json(data, folder):
    data.to_json(folder / "data.json")
    return datasets.Dataset.from_json(str(folder / "data.json"))


def through_parquet(data, folder):
    data.to_parquet(folder / "data.parquet")
    return datasets.Dataset.from_parquet(str(folder / "data.parquet"))


def split_and_joined(data, folder):
    halves = [data.filter(lambda row, odd=odd: len(row["labels"]) % 2 == odd) for odd in (0, 1)]
    return datasets.concatenate_datasets(halves)


@pytest.mark.parametrize("moved", [through_json, through_parquet, split_and_joined])
def test_the_columns_and_what_they_were_made_with_survive(moved, tmp_path):
    student, third = build("llama"), {"distillation_temperature": 1 / 3}
    data = teach(ragged_examples(), build("llama", seed=1), 4, temperature=1 / 3, tokenizer=tokenizer())
    expected = evaluated(student, data, tmp_path, **third)
    data = moved(data, tmp_path)
    assert evaluated(student, data, tmp_path, **third) == pytest.approx(expected, rel=1e-6)
    with pytest.raises(ValueError, match=r"saved at the temperature 0\.333333, but distillation_temperature is 1"):
        evaluated(student, data, tmp_path)
    with pytest.raises(ValueError, match="saved with another tokenizer than the student's"):
        evaluated(student, data, tmp_path, tokenizer(ids=OTHER_IDS), **third)


def test_two_columns_alone_survive_json_which_has_no_infinity(tmp_path):
    student, teacher, examples = build("llama"), build("llama", seed=1), ragged_examples()
    data = through_json(datasets.Dataset.from_list(taught_by(teacher, examples, 4)), tmp_path)
    assert data[0]["teacher_log_probs"][0] == [None] * 4
    expected = plain_top_k_loss(student, teacher, padded(examples), 4).item()
    assert evaluated(student, data, tmp_path) == pytest.approx(expected, rel=1e-5)


def with_logits(example):
    return {"teacher_log_probs": [[-entry for entry in entries] for entries in example["teacher_log_probs"]]}


@pytest.mark.parametrize(
    ("bad_part", "message"),
    [
        (lambda rows: teach(rows, build("llama"), 4, temperature=2), "saved at the temperature 2"),
        (lambda rows: teach(rows, build("llama"), 4).map(with_logits), "not logits or probabilities"),
        (lambda rows: teach([{**rows[0], "position_weight": -1}], build("llama"), 4), "at least 0"),
        (datasets.Dataset.from_list, "needs both .* in every example"),
    ],
)
@pytest.mark.parametrize("split", ["train_dataset", "eval_dataset"])
def test_a_bad_part_of_a_joined_data_set_stops_before_the_first_update(bad_part, message, split, tmp_path):
    good, bad = teach(ragged_examples(), build("llama"), 4), bad_part(ragged_examples(1))
    options = {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer())}
    trainer = trainer_for(build("llama"), good, tmp_path, options, eval_strategy="steps")
    setattr(trainer, split, datasets.concatenate_datasets([good] * 40 + [bad]))
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_student_may_have_added_tokens_but_not_another_size(tmp_path):
    data, words = teach(ragged_examples(), build("llama"), 4, tokenizer=tokenizer()), tokenizer()
    words.add_tokens(["new"])
    assert evaluated(build("llama", vocab_size=CLASSES + 1), data, tmp_path, words) > 0
    with pytest.raises(ValueError, match="has 2000 tokens and the teacher 23"):
        evaluated(build("llama", vocab_size=2000), teach(ragged_examples(), build("llama"), 4), tmp_path)


def test_a_classifier_saved_with_its_labels_in_another_order_stops(tmp_path):
    data = teach([{"input_ids": [5, 6], "label": 1}], classifier(["bad", "fair", "good"], 1), 2)
    assert trainer_for(classifier(["BAD", "FAIR", "GOOD"], 0), data, tmp_path).evaluate()["eval_distillation_loss"] > 0
    with pytest.raises(ValueError, match="saved with other label names"):
        trainer_for(classifier(["good", "fair", "bad"], 0), data, tmp_path).evaluate()


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_teacher_runs_again_only_when_something_has_changed(on_disk, tmp_path):
    teacher, batches = build("lora"), []
    teacher.get_input_embeddings().register_forward_hook(lambda module, inputs, _: batches.append(len(inputs[0])))
    data = datasets.Dataset.from_list(ragged_examples())
    if on_disk:
        data = through_parquet(data, tmp_path)

    def runs(data=data, k=4, **options):
        batches.clear()
        teach(data, teacher, k, batch_size=4, **options)
        return batches

    assert runs() == [4, 2]
    assert not runs()
    assert runs(k=3)
    assert runs(temperature=2)
    assert runs(tokenizer=tokenizer())
    assert runs(data.select([1, 0, 2, 3, 4, 5]))
    with teacher.disable_adapter():
        assert runs()
    assert not runs()
    teacher.get_output_embeddings().weight.data[-1, -1] += 1
    assert runs()


def test_teach_takes_a_name_and_splits_of_text(tmp_path):
    teacher = loaded(build("llama"), tmp_path / "teacher", tokenizer())
    splits = datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["w5 w6 ", "w7 w2"]}))
    data = teach(splits, tmp_path / "teacher", 3)["train"]
    assert list(data["input_ids"]) == [[5, 6, 2], [7, 2]]
    expected = teacher(torch.tensor([[7]])).logits[0, 0].log_softmax(0).topk(3)
    assert data[1]["teacher_classes"] == [[], expected.indices.tolist()]
    assert data[1]["teacher_log_probs"][1] == pytest.approx(expected.values.tolist(), abs=1e-5)
    with pytest.raises(ValueError, match="differs from the student's in 2 ids"):
        teach(splits, teacher, 3, tokenizer=tokenizer(ids=OTHER_IDS))


def test_teach_keeps_a_column_that_the_first_example_lacks():
    examples = [{"input_ids": [5, 6]}, {"input_ids": [7, 8], "position_weight": 0.5}]
    assert list(teach(examples, build("llama"), 2)["position_weight"]) == [None, 0.5]


def test_a_causal_teacher_ignores_the_class_of_a_text():
    plain, labelled = (
        teach([{"text": "w5 w6 ", **more}], build("llama"), 2, tokenizer=tokenizer()) for more in ({}, {"label": 1})
    )
    assert labelled[0] == plain[0] | {"label": 1}


def test_teach_follows_virtual_tokens():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    teacher = peft.get_peft_model(build("llama"), config)
    (example,) = teach([{"input_ids": [5, 6]}], teacher, 1)
    expected = teacher(input_ids=torch.tensor([[5, 6]])).logits[0, 1:-1].argmax(-1, keepdim=True)
    assert example["teacher_classes"] == expected.tolist()


@pytest.mark.parametrize(
    ("name", "data", "options", "message"),
    [
        ("gpt2", [{"input_ids": [5, 6]}], {"k": 0}, "k must"),
        ("gpt2", [{"input_ids": [5, 6]}], {"k": 99}, "k must be at most"),
        ("gpt2", [{"input_ids": [5]}, {"input_ids": [5] * 65}], {}, "has 65 tokens, but the teacher reads 64"),
        ("gpt2", [{"text": "w5"}], {}, "pass tokenizer="),
        ("gpt2", [{"sentence": "w5"}], {"tokenizer": tokenizer()}, "needs input_ids, messages"),
        ("bert-sequence", [{"text": "w5", "label": 1}], {"tokenizer": tokenizer()}, "tokenise it first"),
        ("bert-masked", [{"input_ids": [5, 6]}], {}, "has no labels, and the teacher does not predict the next"),
        ("gpt2", datasets.Dataset.from_dict({"input_ids": [[5]]}).to_iterable_dataset(), {}, "not streamed"),
    ],
)
def test_what_cannot_be_taught_stops(name, data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        teach(data, build(name), **{"k": 2} | options)
