import pytest
import torch
import transformers

import xentw
from tests.transformers.models import (
    CLASSES,
    assert_same,
    batch_for,
    build,
    class_weight,
    outcome,
    plain_loss,
    rows_of,
    token_weight,
    tokenizer,
)
from tests.transformers.test_unseen_models import SHIFTED, UNSHIFTED, Unseen, flat_loss
from tests.transformers.training import one_step, trainer_for
from xentw.transformers import model_loss
from xentw.transformers.weighting import WeightCollator


def weighted():
    return {"loss": xentw.CrossEntropyLoss(class_weight(), label_smoothing=0.1)}


def weighted_batch(name, rows):
    batch = batch_for(name, rows)
    return {**batch, "position_weight": token_weight(batch)}


@pytest.mark.parametrize("name", ["gpt2", "t5", "whisper", "bart-causal", "bert-masked", "bert-sequence", "lora"])
def test_accumulation_and_evaluation_equal_one_large_batch(name, tmp_path):
    model, batch = build(name), weighted_batch(name, 7)
    expected = outcome(model, plain_loss(name, model, batch, class_weight(), 0.1))
    trainer = trainer_for(model, batch, tmp_path, weighted(), gradient_accumulation_steps=4)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected["loss"].item(), rel=1e-5)
    assert_same(one_step(trainer), expected)


@pytest.mark.parametrize("name", [*SHIFTED, "a selection", "a sum", "no reduction"])
def test_the_shift_of_an_unseen_model_is_counted(name, tmp_path):
    """Only some batches have a first label, so the others' values do not show whether it is scored."""
    model, batch = Unseen(score=(SHIFTED | UNSHIFTED)[name]), weighted_batch("gpt2", 6)
    batch["labels"][1:, 0] = -100
    expected = outcome(model, model_loss(model, batch, **weighted()))
    assert_same(one_step(trainer_for(model, batch, tmp_path, weighted(), gradient_accumulation_steps=3)), expected)


def test_labels_that_the_model_skips_are_not_miscounted(tmp_path):
    model = Unseen(score=lambda logits, labels: flat_loss(logits[:, 2:], labels[:, 2:]))
    with pytest.raises(ValueError, match="the mean over batches would be wrong"):
        trainer_for(model, batch_for("gpt2"), tmp_path, gradient_accumulation_steps=2).train()


def test_an_auxiliary_loss_is_averaged(tmp_path):
    model, batch = build("mixtral"), batch_for("mixtral")
    counts = (batch["labels"][:, 1:] != -100).sum(1)
    losses = torch.stack([model(**rows_of(batch, [row])).loss for row in range(4)])
    expected = outcome(model, (losses * counts).sum() / counts.sum())
    sizes = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1, "gradient_accumulation_steps": 4}
    trainer = trainer_for(model, batch, tmp_path, **sizes)
    assert_same(one_step(trainer), expected)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected["loss"].item(), rel=1e-5)


@pytest.mark.parametrize(
    ("arguments", "tolerance"),
    [
        ({"gradient_checkpointing": True}, 1e-5),
        ({"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}, 1e-5),
        ({"bf16": True}, 2e-2),  # bfloat16 has 8 bits
        pytest.param({"torch_compile": True, "torch_compile_backend": "aot_eager"}, 1e-5, marks=pytest.mark.slow),
    ],
)
def test_training_modes_agree(arguments, tolerance, tmp_path, said):
    model, batch = build("gpt2"), weighted_batch("gpt2", 4)
    expected = outcome(model, plain_loss("gpt2", model, batch, class_weight(), 0.1))
    trainer = trainer_for(model, batch, tmp_path, weighted(), gradient_accumulation_steps=2, **arguments)
    assert_same(one_step(trainer), expected, tolerance)
    assert said() == ["GPT2LMHeadModel: its head is fused with the loss"]


def test_label_smoothing_factor_alone_is_stocks(tmp_path):
    batch, arguments = batch_for("t5"), {"label_smoothing_factor": 0.1, "per_device_train_batch_size": 4}
    batch["decoder_input_ids"] = build("t5").prepare_decoder_input_ids_from_labels(batch["labels"])
    ours, stock = (
        one_step(trainer_for(build("t5"), batch, tmp_path, cls=cls, **arguments))
        for cls in (None, transformers.Seq2SeqTrainer)
    )
    assert_same(ours, stock)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("gpt2", {}), ("bert-sequence", {}), ("t5", {"predict_with_generate": True, "generation_max_length": 8})],
)
def test_metrics_and_predictions_are_stocks(name, arguments, tmp_path):
    model, batch = build(name), weighted_batch(name, 5)
    metrics = {"compute_metrics": lambda found: {"total": float(found.predictions.sum() + found.label_ids.sum())}}
    stock_class = transformers.Seq2SeqTrainer if arguments else transformers.Trainer
    trainers = [
        trainer_for(model, batch, tmp_path, metrics | weighted(), **arguments),
        trainer_for(model, batch, tmp_path, metrics, stock_class, **arguments),
    ]
    ours, stock = (trainer.predict(trainer.eval_dataset) for trainer in trainers)
    assert_same(ours.predictions, stock.predictions)
    assert ours.metrics["test_total"] == pytest.approx(stock.metrics["test_total"])
    expected = plain_loss(name, model, batch, class_weight(), 0.1).item()
    assert ours.metrics["test_loss"] == pytest.approx(expected, rel=1e-5)

    unlabelled = [{key: row[key] for key in row if key != "labels"} for row in trainers[0].eval_dataset]
    assert_same(trainers[0].predict(unlabelled).predictions, stock.predictions)


def test_resuming_and_loading_without_xentw(tmp_path):
    def train(folder, **options):
        arguments = {"max_steps": 4, "learning_rate": 0.01, "optim": "adamw_torch", "gradient_accumulation_steps": 2}
        saving = {"save_strategy": "steps", "save_steps": 2}
        trainer = trainer_for(build("gpt2"), weighted_batch("gpt2", 12), folder, weighted(), **arguments, **saving)
        trainer.train(**options)
        return trainer.model.state_dict()

    whole = train(tmp_path / "whole")
    assert not torch.equal(whole["lm_head.weight"], build("gpt2").lm_head.weight)
    assert_same(train(tmp_path / "resumed", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2")), whole, 0)
    saved = tmp_path / "whole/checkpoint-4"
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(saved).state_dict(), whole, 0)
    assert not [path.name for path in saved.iterdir() if b"xentw." in path.read_bytes()]


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [({}, {"label_smoothing_factor": 0.1}, "label_smoothing_factor"), ({"compute_loss_func": min}, {}, "loss_func")],
)
def test_a_second_loss_is_an_error(options, arguments, message, tmp_path):
    with pytest.raises(ValueError, match=f"loss= .*cannot go with .*{message}"):
        trainer_for(build("gpt2"), batch_for("gpt2"), tmp_path, weighted() | options, **arguments)


@pytest.mark.parametrize("own_function", [False, True])
def test_without_options_other_losses_stay_stocks(own_function, tmp_path):
    def squares(output, labels, num_items_in_batch):
        return output.logits.square().sum() / num_items_in_batch

    model, batch = build("bert-sequence"), batch_for("bert-sequence")
    if not own_function:
        batch["labels"] = torch.rand(4, CLASSES).round()  # multi-label
        assert_same(model_loss(model, batch), model(**batch).loss)
    options = {"compute_loss_func": squares} if own_function else {}
    ours, stock = (
        trainer_for(model, batch, tmp_path, options, cls, gradient_accumulation_steps=2)
        for cls in (None, transformers.Trainer)
    )
    assert_same(one_step(ours), one_step(stock))
    assert ours.evaluate()["eval_loss"] == stock.evaluate()["eval_loss"]
    with pytest.raises(ValueError, match=r"compute_loss_func|tensor of integers"):
        trainer_for(model, {**batch, "position_weight": torch.ones(4)}, tmp_path, options).train()


def test_ragged_token_weights_reach_the_loss(tmp_path):
    model, batch = build("t5"), weighted_batch("t5", 4)
    lengths = batch["attention_mask"].sum(1)
    examples = [{key: value[row, : lengths[row]].tolist() for key, value in batch.items()} for row in range(4)]
    options = {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer(), model)}
    expected = outcome(model, plain_loss("t5", model, batch))
    assert_same(one_step(trainer_for(model, examples, tmp_path, options, gradient_accumulation_steps=2)), expected)


@pytest.mark.parametrize(
    ("collator", "expected"),
    [
        (transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False), [[1, 2, 3], [4, 4, 0]]),
        (transformers.DataCollatorForLanguageModeling(tokenizer("left"), mlm=False), [[1, 2, 3], [0, 4, 4]]),
        (transformers.DataCollatorWithFlattening(), [[1, 2, 3, 4, 4]]),
    ],
)
def test_weights_are_laid_out_as_the_labels(collator, expected):
    examples = [{"input_ids": [5, 6, 7], "position_weight": [1, 2, 3]}, {"input_ids": [8, 9], "position_weight": 4}]
    assert WeightCollator(collator)(examples)["position_weight"].tolist() == expected


def test_ones_own_collator_may_drop_the_column_or_return_it():
    examples = [{"label": 1, "position_weight": 0.5}, {"label": 0, "position_weight": 2}]
    dropping = WeightCollator(lambda rows: {"labels": torch.tensor([1, 0])})
    returning = WeightCollator(lambda rows: {"position_weight": [2 * row["position_weight"] for row in rows]})
    assert dropping(examples)["position_weight"].tolist() == [0.5, 2]
    assert returning(examples)["position_weight"] == [1, 4]


@pytest.mark.parametrize(
    ("weight", "message"),
    [(-1, "at least 0, not -1"), (float("nan"), "finite"), (None, "not None"), ([1, 1], "3 labels, but .* shape .2,.")],
)
def test_bad_weights(weight, message):
    collator = WeightCollator(transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False))
    with pytest.raises(ValueError, match=message):
        collator([{"input_ids": [5, 6, 7], "position_weight": weight}])
