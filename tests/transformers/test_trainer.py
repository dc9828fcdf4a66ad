import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import xentw
from tests.transformers.models import (
    BERT,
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
from tests.transformers.training import examples_of, one_step, trainer_for
from xentw.transformers import Trainer, model_loss


def weighted(**options):
    return {"loss": xentw.CrossEntropyLoss(class_weight(), label_smoothing=0.1, **options)}


def weighted_batch(name, rows):
    batch = batch_for(name, rows)
    return {**batch, "position_weight": token_weight(batch)}


@pytest.mark.parametrize("name", ["gpt2", "whisper", "bart-causal", "bert-sequence", "lora"])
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
        trainer_for(model, batch_for("gpt2"), tmp_path, weighted(), gradient_accumulation_steps=2).train()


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
        pytest.param(
            {"torch_compile": True, "torch_compile_backend": "aot_eager"}, 1e-5, marks=pytest.mark.slow, id="compiled"
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing:FutureWarning")
def test_training_modes_agree(arguments, tolerance, tmp_path, said):
    model, batch = build("gpt2"), weighted_batch("gpt2", 4)
    expected = outcome(model, plain_loss("gpt2", model, batch, class_weight(), 0.1))
    trainer = trainer_for(model, batch, tmp_path, weighted(), gradient_accumulation_steps=2, **arguments)
    assert_same(one_step(trainer), expected, tolerance)
    fused, plan = said()
    assert fused == "GPT2LMHeadModel: its head is fused with the loss"
    assert plan.startswith("GPT2LMHeadModel: the loss runs on the cpu backend, by the plan")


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


@pytest.mark.parametrize("samples", [None, 2])
def test_resuming_and_loading_without_xentw(samples, tmp_path):
    def train(folder, **options):
        arguments = {"max_steps": 4, "learning_rate": 0.01, "optim": "adamw_torch", "gradient_accumulation_steps": 2}
        saving = {"save_strategy": "steps", "save_steps": 2}
        loss = weighted(gradient_samples=samples)
        trainer = trainer_for(build("gpt2"), weighted_batch("gpt2", 12), folder, loss, **arguments, **saving)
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


class OwnLoss:
    """A user's subclass, as transformers' documentation writes one."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        total = F.cross_entropy(logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:], reduction="sum")
        return total / num_items_in_batch


class AddedTerm:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
        added = output.logits.square().sum() / (num_items_in_batch or output.logits.numel())
        return (loss + added, output) if return_outputs else loss + added


@pytest.mark.parametrize(("name", "mixin"), [("llama", OwnLoss), ("llama", AddedTerm), ("bert-sequence", AddedTerm)])
def test_a_subclass_sees_transformers_own_count(name, mixin, tmp_path):
    model, batch = build(name), batch_for(name)
    if name == "llama":
        batch["labels"][:, 0] = -100  # Some versions of transformers count it.
    else:
        model.accepts_loss_kwargs = False
    ours, theirs = (
        trainer_for(model, batch, tmp_path, cls=type("Own", (mixin, base), {}), gradient_accumulation_steps=2)
        for base in (Trainer, transformers.Trainer)
    )
    assert_same(one_step(ours), one_step(theirs))


def test_a_term_that_a_subclass_adds_is_in_eval_loss(tmp_path):
    class PlusOne(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
            return loss + 1, output

    metrics = trainer_for(build("gpt2"), batch_for("gpt2"), tmp_path, cls=PlusOne).evaluate()
    assert metrics["eval_loss"] == pytest.approx(metrics["eval_nll_loss"] + 1)


def image_model(name, **settings):
    cls = getattr(transformers, name)
    torch.manual_seed(0)
    return cls(cls.config_class(num_labels=3, hidden_sizes=[4], depths=[1], drop_path_rate=0.0, **settings))


def segformer():
    stages = {"num_encoder_blocks": 1, "patch_sizes": [3], "strides": [2], "sr_ratios": [1], "mlp_ratios": [1]}
    model = image_model(
        "SegformerForSemanticSegmentation",
        num_attention_heads=[1],
        decoder_hidden_size=4,
        classifier_dropout_prob=0.0,
        **stages,
    )
    model.decode_head.batch_norm = torch.nn.Identity()  # It would see other statistics in smaller batches.
    labels = torch.randint(3, (4, 4, 4))
    labels[0, 1:] = model.config.semantic_loss_ignore_index
    return model, {"pixel_values": torch.randn(4, 3, 4, 4), "labels": labels}


def test_a_model_that_takes_no_count_gets_the_whole_gradient(tmp_path):
    model = image_model("ConvNextForImageClassification", num_stages=1)
    batch = {"pixel_values": torch.randn(8, 3, 4, 4), "labels": torch.randint(3, (8,))}
    expected = outcome(model, model(**batch).loss)
    assert_same(one_step(trainer_for(model, batch, tmp_path, gradient_accumulation_steps=4)), expected)


def test_the_void_label_of_a_config_is_not_counted(tmp_path):
    model, batch = segformer()
    expected = outcome(model, model(**batch).loss)
    assert_same(one_step(trainer_for(model, batch, tmp_path, gradient_accumulation_steps=2)), expected)


def test_debertas_classifier_under_accumulation(tmp_path):
    model, batch = build("deberta-sequence"), batch_for("deberta-sequence", 8)
    batch["labels"][0] = -100
    expected = outcome(model, model(**batch).loss)
    trainer = trainer_for(model, batch, tmp_path, gradient_accumulation_steps=4, per_device_eval_batch_size=1)
    assert_same(one_step(trainer), expected)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected["loss"].item(), rel=1e-5)


def test_weights_of_pixels(tmp_path):
    model, batch = segformer()
    weight = token_weight(batch)
    logits = F.interpolate(model(batch["pixel_values"]).logits, size=(4, 4), mode="bilinear")
    losses = F.cross_entropy(logits, batch["labels"], ignore_index=255, reduction="none")
    expected = outcome(model, (weight * losses).sum() / weight[batch["labels"] != 255].sum())
    trainer = trainer_for(model, {**batch, "position_weight": weight}, tmp_path, gradient_accumulation_steps=2)
    assert_same(one_step(trainer), expected)


@pytest.mark.parametrize(
    ("normalize_by", "rows", "factor"), [("weights", 3, 1), ("tokens", 1, 0.01), ("tokens", 3, 0.01)]
)
def test_a_light_example_makes_a_small_update(normalize_by, factor, rows, tmp_path):
    model, batch = build("gpt2"), batch_for("gpt2", rows)
    expected = outcome(model, model(**batch).loss)
    batch["position_weight"] = torch.full((rows,), 0.01)
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": rows}
    found = one_step(trainer_for(model, batch, tmp_path, {"normalize_by": normalize_by}, **sizes))
    assert_same({name: value / factor for name, value in found.items()}, expected)


def test_recompute_comes_through_the_loss_and_is_logged_once(tmp_path, said):
    model, batch = build("gpt2"), weighted_batch("gpt2", 4)
    expected = outcome(model, plain_loss("gpt2", model, batch, class_weight(), 0.1))
    trainer = trainer_for(model, batch, tmp_path, weighted(recompute=True), gradient_accumulation_steps=2, max_steps=2)
    assert_same(one_step(trainer), expected)
    _fused, plan = said()
    assert plan.endswith('by the plan "recompute"')


def test_a_sampled_gradient_leaves_the_loss_and_evaluation_exact(tmp_path):
    model, batch = build("gpt2"), weighted_batch("gpt2", 2)
    expected = outcome(model, plain_loss("gpt2", model, batch, class_weight(), 0.1))
    assert_same(one_step(trainer_for(model, batch, tmp_path, weighted(gradient_samples=CLASSES))), expected)

    metrics = {"compute_metrics": lambda found: {}}  # which needs the logits
    trainer = trainer_for(model, batch, tmp_path, weighted(gradient_samples=2) | metrics)
    found = one_step(trainer)
    assert_same(found["loss"], expected["loss"])
    assert not torch.allclose(found["transformer.wte.weight"], expected["transformer.wte.weight"], atol=1e-3)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected["loss"].item(), rel=1e-5)


def test_a_weight_that_would_cancel_in_every_update_stops(tmp_path):
    by_example = batch_for("gpt2") | {"position_weight": torch.rand(4)}
    for name, batch, options in (("gpt2", by_example, {}), ("bert-sequence", batch_for("bert-sequence"), weighted())):
        with pytest.raises(ValueError, match='pass normalize_by="tokens"'):
            trainer_for(build(name), batch, tmp_path, options, per_device_train_batch_size=1).train()
    model, by_label = build("gpt2"), weighted_batch("gpt2", 1)
    expected = outcome(model, plain_loss("gpt2", model, by_label))
    assert_same(one_step(trainer_for(model, by_label, tmp_path, per_device_train_batch_size=1)), expected)


@pytest.mark.parametrize("alpha", [0.9, 0.5])
def test_a_distillation_option_without_a_teacher_stops(alpha, tmp_path):
    model, batch = build("gpt2"), batch_for("gpt2")
    misnamed = batch | {"teacher_ids": batch["labels"]}
    trainer = trainer_for(model, misnamed, tmp_path, {"distillation_alpha": alpha})
    with pytest.raises(ValueError, match="distillation_alpha= needs teacher=, or the columns teacher_classes"):
        trainer.train()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(model(**batch).loss.item(), rel=1e-5)
    with pytest.raises(ValueError, match="distillation_temperature= needs teacher="):
        model_loss(model, batch, distillation_temperature=2)
    assert_same(model_loss(model, batch, distillation_alpha=0), model(**batch).loss)


@pytest.mark.parametrize("lost", ["loss=", "teacher=", "the column position_weight"])
def test_an_override_that_would_lose_an_option_stops_before_the_update(lost, tmp_path):
    class OnlyTheModel(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    options = {"loss=": weighted(), "teacher=": {"teacher": build("gpt2")}}.get(lost)
    batch = batch_for("gpt2") if options else weighted_batch("gpt2", 4)
    trainer = trainer_for(build("gpt2"), batch, tmp_path, options, OnlyTheModel, learning_rate=1.0)
    with pytest.raises(ValueError, match=f"OnlyTheModel.compute_loss does not call .*, so {lost} would be lost"):
        trainer.train()
    assert_same(trainer.model.state_dict(), build("gpt2").state_dict(), 0)


def test_the_weights_of_a_span_task_stop(tmp_path):
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(**BERT))
    examples = [{"input_ids": [5, 6], "start_positions": 0, "end_positions": 1, "position_weight": 0.5}] * 2
    with pytest.raises(ValueError, match="span tasks need the model's own loss"):
        trainer_for(model, examples, tmp_path).train()


def test_a_column_that_does_not_reach_the_batches_stops(tmp_path):
    data = datasets.Dataset.from_list(examples_of(weighted_batch("gpt2", 4)))
    data.set_transform(lambda rows: {name: rows[name] for name in ("input_ids", "labels")})
    with pytest.raises(ValueError, match="has the column position_weight, but its batches do not"):
        trainer_for(build("gpt2"), data, tmp_path).train()


class OnlyLogits(Unseen):
    def forward(self, input_ids, attention_mask):
        return {"logits": self.head(self.embedding(input_ids))}


class TwoAhead(Unseen):
    def forward(self, input_ids, attention_mask, labels, **kwargs):
        total = flat_loss(self.head(self.embedding(input_ids))[:, :-2], labels[:, 2:], reduction="sum")
        return {"loss": total / kwargs.get("num_items_in_batch", 10)}


def discriminator():
    """It has dropout, which a trial run must leave as it would have been."""
    torch.manual_seed(0)
    return transformers.ElectraForPreTraining(transformers.ElectraConfig(**BERT, embedding_size=8))


def in_halves(logits, labels):
    return sum(flat_loss(*half) for half in zip(logits.chunk(2), labels.chunk(2), strict=True))


OTHER_LOSSES = {
    "a discriminator": (discriminator, {}),
    "halves of the labels": (lambda: Unseen(score=in_halves), {}),
    "two tokens ahead": (TwoAhead, {}),
    "its own smoothing": (lambda: Unseen(score=lambda z, y: flat_loss(z, y, label_smoothing=0.2)), {}),
    "its own ignore_index": (lambda: Unseen(score=lambda z, y: flat_loss(z, y.clamp(min=1), ignore_index=1)), {}),
    "only logits": (OnlyLogits, {"label_smoothing_factor": 0.1, "label_names": ["labels"]}),
}


@pytest.mark.parametrize("name", OTHER_LOSSES)
def test_without_options_a_model_with_another_loss_trains_as_under_stock(name, tmp_path):
    make_model, arguments = OTHER_LOSSES[name]
    batch = batch_for("gpt2")
    if name == "a discriminator":
        batch["labels"] = batch["input_ids"] % 2
    if name == "two tokens ahead":
        batch["labels"][:, :2] = -100  # so that this batch does not show which ones the model skips
    arguments = arguments | {"gradient_accumulation_steps": 2, "per_device_eval_batch_size": 4}
    ours, stock = (
        trainer_for(make_model(), batch, tmp_path, cls=cls, **arguments) for cls in (None, transformers.Trainer)
    )
    with torch.random.fork_rng():
        expected = one_step(stock)
    assert_same(one_step(ours), expected, 0)
    assert ours.evaluate()["eval_loss"] == stock.evaluate()["eval_loss"]


def test_data_parallel_is_left_to_stock_or_stops(tmp_path, monkeypatch):
    model, batch = build("gpt2"), batch_for("gpt2")
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    assert trainer_for(model, batch, tmp_path).leaves_loss_to_base(model, batch)
    with pytest.raises(ValueError, match="loss= cannot go with DataParallel"):
        trainer_for(model, batch, tmp_path, weighted())


def test_generation_beside_label_smoothing_factor_smooths_once(tmp_path):
    model, batch = build("t5"), batch_for("t5")
    arguments = {"label_smoothing_factor": 0.1, "predict_with_generate": True, "generation_max_length": 8}
    trainer = trainer_for(model, batch, tmp_path, **arguments)
    expected = plain_loss("t5", model, batch, smoothing=0.1).item()
    assert trainer.predict(trainer.eval_dataset).metrics["test_loss"] == pytest.approx(expected, rel=1e-5)


def test_class_weights_move_to_the_device_when_the_trainer_is_built(tmp_path, monkeypatch):
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    monkeypatch.setattr(transformers.TrainingArguments, "device", torch.device("meta"))
    assert Trainer(build("gpt2"), arguments, **weighted()).loss.weight.is_meta


def test_under_prompt_tuning_the_first_label_counts_in_the_divisor(tmp_path):
    model = peft.get_peft_model(build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    batch = batch_for("llama")
    expected = outcome(model, model(**batch).loss)
    trainer = trainer_for(model, batch, tmp_path, gradient_accumulation_steps=2)
    assert_same(one_step(trainer), expected)
