import copy
import math
import warnings
from unittest import mock

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl

import xentw
import xentw.transformers
import xentw.trl
from tests.transformers import examples
from tests.transformers.models import (
    CLASSES,
    assert_same,
    build,
    class_weight,
    outcome,
    padded,
    plain_loss,
    ragged_examples,
    scored,
    tokenizer,
)
from tests.transformers.teachers.test_matching import OTHER_IDS
from tests.transformers.training import one_step
from tests.trl.training import chat_tokenizer, chats, log_of, sft_trainer
from xentw.transformers import model_loss, teach

LAYOUTS = {
    "padded": {},
    "padding-free": {"padding_free": True, "max_length": None, "pad_to_multiple_of": 8},
    "packed": {"packing": True, "max_length": 12},
    "packed and padding-free": {"packing": True, "padding_free": True, "max_length": 12, "shuffle_dataset": True},
}
TRAINING = {"max_steps": 3, "logging_steps": 2, "learning_rate": 0.1, "gradient_accumulation_steps": 2}
ONE_UPDATE = {"gradient_accumulation_steps": 3}


def assert_logs_alike(ours, theirs):
    assert len(ours) == len(theirs)
    for our_entry, their_entry in zip(ours, theirs, strict=True):
        assert {key: our_entry[key] for key in their_entry} == pytest.approx(their_entry, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("llama", {"packing": True, "max_length": 24, "assistant_only_loss": True}),
        ("gemma2", {"padding_free": True, "max_length": None, "loss_type": "dft"}),
        ("mixtral", {}),
        ("mixtral", {"router_aux_loss_coef": 2.0, "packing": True, "max_length": 24}),
        ("mixtral", {"router_aux_loss_coef": 0.0}),
    ],
)
def test_without_options_it_has_trls_loss_and_log(name, arguments, tmp_path, said):
    ours, theirs = (
        sft_trainer(build(name), chats(), tmp_path, cls=cls, eval_strategy="steps", **TRAINING, **arguments)
        for cls in (xentw.trl.SFTTrainer, trl.SFTTrainer)
    )
    log = log_of(ours)
    assert_logs_alike(log, log_of(theirs))
    assert_same(ours.model.state_dict(), theirs.model.state_dict())
    assert {"nll_loss", "token_accuracy", "entropy", "eval_nll_loss", "eval_entropy"} <= set().union(*log)
    assert "is fused" in said()[0]


def weighted_examples():
    rows = ragged_examples()
    for row, example in enumerate(rows):
        example["position_weight"] = [0.5 + (row + index) % 3 for index in range(len(example["labels"]))]
    return rows


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_and_a_saved_teacher_follow_their_labels(layout, tmp_path):
    student, teacher, rows = build("llama"), build("llama", seed=1), weighted_examples()
    loss = xentw.CrossEntropyLoss(class_weight(), label_smoothing=0.1)
    expected = outcome(student, model_loss(student, padded(rows), loss, teacher=teacher))
    for data, options in ((teach(rows, teacher, CLASSES), {}), (rows, {"teacher": teacher})):
        trainer = sft_trainer(
            copy.deepcopy(student), data, tmp_path, {"loss": loss, **options}, **ONE_UPDATE, **LAYOUTS[layout]
        )
        trainer.model.zero_grad()
        assert_same(one_step(trainer), expected, 1e-4)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected["loss"].item(), rel=1e-4)


@pytest.mark.parametrize(
    "arguments",
    [
        {"packing": True},
        {"packing": True, "shuffle_dataset": True},
        {"packing": True, "packing_strategy": "bfd_split"},
        {"packing": True, "packing_strategy": "wrapped"},
        {"shuffle_dataset": True},
        pytest.param({"truncation_mode": "keep_end"}, marks=pytest.mark.filterwarnings("ignore::FutureWarning")),
    ],
)
@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_columns_are_cut_and_packed_as_trl_does_the_labels(arguments, is_streamed, tmp_path):
    """Each column repeats the tokens."""
    rows = ragged_examples()
    for example in rows:
        example["position_weight"] = [float(token) for token in example["input_ids"]]
        example["teacher_classes"] = [[token, 0] for token in example["input_ids"]]
        example["teacher_log_probs"] = [[-float(token), -9.0] for token in example["input_ids"]]
    data = datasets.Dataset.from_list(rows)
    data = data.to_iterable_dataset() if is_streamed else data
    ours, theirs = (
        list(sft_trainer(build("llama"), data, tmp_path, cls=cls, max_length=5, **arguments).train_dataset)
        for cls in (xentw.trl.SFTTrainer, trl.SFTTrainer)
    )
    assert [row["labels"] for row in ours] == [row["labels"] for row in theirs]
    for row in ours:
        assert row["position_weight"] == row["input_ids"]
        assert row["teacher_classes"] == [[token, 0] for token in row["input_ids"]]
        assert row["teacher_log_probs"] == [[-token, -9] for token in row["input_ids"]]


def test_a_chats_one_weight_goes_to_each_of_its_labels(tmp_path):
    model, rows = build("llama"), chats(4)
    tokenised = list(sft_trainer(build("llama"), rows, tmp_path, assistant_only_loss=True).train_dataset)
    batch = padded([{"input_ids": row["input_ids"], "labels": row["labels"]} for row in tokenised])
    batch["position_weight"] = class_weight()[[0, 5, 10, 20]]
    expected = outcome(model, plain_loss("llama", model, batch))
    rows = [
        {**row, "position_weight": weight} for row, weight in zip(rows, batch["position_weight"].tolist(), strict=True)
    ]
    model.zero_grad()
    trainer = sft_trainer(model, rows, tmp_path, packing=True, max_length=24, assistant_only_loss=True, **ONE_UPDATE)
    assert_same(one_step(trainer), expected)


def test_dft_multiplies_a_positions_whole_loss(tmp_path):
    model, rows = build("llama"), weighted_examples()
    logits, target, weight, _ = scored("llama", model, padded(rows))
    probability = F.cross_entropy(logits, target, reduction="none").neg().exp().detach()
    losses = probability * F.cross_entropy(logits, target, label_smoothing=0.1, reduction="none")
    expected = outcome(model, losses @ weight / weight[target != -100].sum())
    model.zero_grad()
    options = {"loss": xentw.CrossEntropyLoss(label_smoothing=0.1)}
    assert_same(one_step(sft_trainer(model, rows, tmp_path, options, loss_type="dft", **ONE_UPDATE)), expected)


def test_label_smoothing_factor_is_fused_and_draws_no_warning(tmp_path, said):
    model, rows = build("llama"), ragged_examples()
    expected = outcome(model, plain_loss("llama", model, padded(rows), smoothing=0.1))
    model.zero_grad()
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)
        trainer = sft_trainer(model, rows, tmp_path, label_smoothing_factor=0.1, **ONE_UPDATE)
    assert_same(one_step(trainer), expected)
    assert "is fused" in said()[0]


def test_with_peft_config_the_model_teaches_as_its_base(tmp_path):
    model, rows = build("llama"), ragged_examples()
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    trainer = sft_trainer(model, rows, tmp_path, {"peft_config": config, "teacher": model}, **ONE_UPDATE)
    expected = outcome(trainer.model, model_loss(trainer.model, padded(rows), teacher=build("llama")))
    trainer.model.zero_grad()
    assert_same(one_step(trainer), expected)


def test_a_resumed_run_with_a_sampled_gradient_equals_the_unbroken_one(tmp_path):
    def train(folder, samples, resume=None):
        options = {"loss": xentw.CrossEntropyLoss(label_smoothing=0.1, gradient_samples=samples)}
        saving = {"save_strategy": "steps", "save_steps": 2}
        trainer = sft_trainer(build("llama"), chats(), folder, options, max_length=24, **TRAINING, **saving)
        trainer.train(resume)
        return trainer.model.lm_head.weight

    whole = train(tmp_path / "whole", 2)
    assert_same(train(tmp_path / "resumed", 2, str(tmp_path / "whole/checkpoint-2")), whole, 0)
    assert not whole.allclose(train(tmp_path / "exact", None), atol=1e-4)


def test_in_bfloat16_the_loss_is_trls_to_its_precision(tmp_path):
    """It is TRL's default."""
    ours, theirs = (
        one_step(sft_trainer(build("llama"), chats(), tmp_path, cls=cls, bf16=True, packing=True, max_length=24))
        for cls in (xentw.trl.SFTTrainer, trl.SFTTrainer)
    )
    assert_same(ours, theirs, 2e-2)


def test_metrics_get_the_logits(tmp_path):
    options = {"compute_metrics": lambda found: {"classes": found.predictions.shape[-1]}}
    assert sft_trainer(build("llama"), ragged_examples(), tmp_path, options).evaluate()["eval_classes"] == CLASSES


def test_no_labels_give_nan(tmp_path):
    rows = [{**row, "labels": [-100 for _ in row["labels"]]} for row in ragged_examples()]
    assert math.isnan(sft_trainer(build("llama"), rows, tmp_path, max_length=None).evaluate()["eval_loss"])


def test_what_cannot_work_stops_by_name(tmp_path):
    rows = ragged_examples()
    with pytest.raises(ValueError, match="loss_type='dft' cannot go with a teacher"):
        sft_trainer(build("llama"), rows, tmp_path, {"teacher": build("llama")}, loss_type="dft").train()
    with pytest.raises(ValueError, match="labels, but a position_weight of shape"):
        sft_trainer(build("llama"), [{**row, "position_weight": [1.0]} for row in chats()], tmp_path, packing=True)
    with pytest.raises(ValueError, match="teacher_classes needs as many lists"):
        sft_trainer(build("llama"), [{**row, "teacher_classes": [[1]]} for row in rows], tmp_path)


@pytest.mark.parametrize(
    "bases", [(xentw.transformers.Trainer, trl.SFTTrainer), (trl.SFTTrainer, xentw.transformers.Trainer)]
)
def test_mixing_the_plain_trainer_with_trls_stops(bases):
    with pytest.raises(TypeError, match=r"use xentw\.trl\.SFTTrainer"):
        type("Mixed", bases, {})


def prompts_and_completions():
    return [{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in chats(4)]


@pytest.mark.parametrize(
    ("rows", "arguments"),
    [
        (chats(4), {"assistant_only_loss": True, "packing": True, "max_length": 24}),
        (chats(4), {"max_length": 6}),
        (prompts_and_completions(), {}),
        ([{"prompt": "w5 w6 ", "completion": "w7 "}, {"prompt": "w8 ", "completion": "w9 w10 w2"}], {}),
        ([{"text": "w5 w6 w7 "}, {"text": "w8 w9 w2"}], {}),
    ],
)
def test_a_teacher_saved_from_text_teaches_as_the_live_one(rows, arguments, tmp_path):
    teacher, options = build("gemma2", seed=1), {"distillation_temperature": 2.0}
    data = teach(rows, teacher, CLASSES, temperature=2.0, tokenizer=chat_tokenizer())
    saved = sft_trainer(build("llama"), data, tmp_path, options, **ONE_UPDATE, **arguments)
    live = sft_trainer(build("llama"), rows, tmp_path, options | {"teacher": teacher}, **ONE_UPDATE, **arguments)
    assert_same(one_step(saved), one_step(live))


def test_teach_takes_rows_that_trl_has_packed(tmp_path):
    teacher, packing = build("llama", seed=1), {"packing": True, "max_length": 24}
    live = sft_trainer(build("llama"), chats(4), tmp_path, {"teacher": teacher}, **packing)
    data = teach(live.train_dataset, teacher, CLASSES)
    saved = sft_trainer(build("llama"), data, tmp_path, dataset_kwargs={"skip_prepare_dataset": True})
    assert saved.evaluate()["eval_loss"] == pytest.approx(live.evaluate()["eval_loss"], rel=1e-5)


def test_what_a_teacher_was_saved_with_is_checked_after_packing(tmp_path):
    teacher, packing = build("llama"), {"packing": True, "max_length": 24}
    hot = teach(ragged_examples(), teacher, 2, temperature=2.0)
    for data, arguments in ((hot, packing), (trl.pack_dataset(hot, 24), {})):
        with pytest.raises(ValueError, match="saved at the temperature 2"):
            sft_trainer(build("llama"), data, tmp_path, **arguments).train()
    foreign = teach(ragged_examples(), teacher, 2, tokenizer=tokenizer(ids=OTHER_IDS))
    with pytest.raises(ValueError, match="saved with another tokenizer"):
        sft_trainer(build("llama"), foreign, tmp_path, **packing).train()
    words = chat_tokenizer()
    words.chat_template = words.chat_template.replace("w5", "w6")
    with pytest.raises(ValueError, match="the teacher read other tokens than the trainer makes"):
        sft_trainer(build("llama"), teach(chats(2), teacher, 2, tokenizer=words), tmp_path, **packing)


def test_an_adapter_on_the_head_is_trained(tmp_path):
    model, rows = build("lora-on-head"), ragged_examples()
    expected = outcome(model, plain_loss("llama", model, padded(rows)))
    model.zero_grad()
    assert_same(one_step(sft_trainer(model, rows, tmp_path, **ONE_UPDATE)), expected)
    with pytest.raises(ValueError, match="lm_head"):
        sft_trainer(build("lora-on-head"), rows, tmp_path, cls=trl.SFTTrainer)


@pytest.mark.parametrize("arguments", [{}, {"packing": True, "max_length": 12}])
@pytest.mark.parametrize("by_label", [False, True])
def test_the_unweighted_part_of_a_joined_data_set_weighs_one(arguments, by_label, tmp_path):
    model, rows = build("llama"), weighted_examples()
    for index, row in enumerate(rows):
        if index < 3 or not by_label:
            row["position_weight"] = [1.0 if index < 3 else 2.0 * index] * len(row["labels"])
    expected = outcome(model, plain_loss("llama", model, padded(rows)))
    weighted = rows[3:] if by_label else [{**row, "position_weight": row["position_weight"][0]} for row in rows[3:]]
    data = datasets.concatenate_datasets([datasets.Dataset.from_list(part) for part in (ragged_examples(3), weighted)])
    model.zero_grad()
    assert_same(one_step(sft_trainer(model, data, tmp_path, **ONE_UPDATE, **arguments)), expected)


def test_a_weight_that_would_cancel_in_every_update_stops(tmp_path):
    rows = [{**row, "position_weight": 0.5} for row in chats(2)]
    with pytest.raises(ValueError, match='pass normalize_by="tokens"'):
        sft_trainer(build("llama"), rows, tmp_path, per_device_train_batch_size=1).train()


class OffloadingOnTheCpu(torch.autograd.graph.save_on_cpu):
    """TRL's own needs an accelerator. Its hooks on the head are still the real ones."""

    def __init__(self, **options):
        super().__init__()

    def update_model_params(self, model):
        pass


def test_activation_offloading_stays_fused(tmp_path, said, monkeypatch):
    monkeypatch.setattr("trl.models.activation_offloading.OffloadActivations", OffloadingOnTheCpu)
    model, rows = build("llama"), ragged_examples()
    expected = outcome(model, plain_loss("llama", model, padded(rows)))
    model.zero_grad()
    assert_same(one_step(sft_trainer(model, rows, tmp_path, activation_offloading=True, **ONE_UPDATE)), expected)
    assert model.lm_head._forward_hooks
    assert "is fused" in said()[0]


def test_building_a_trainer_reports_nothing_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    send = mock.Mock()
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", send)
    for cls, reports in ((xentw.trl.SFTTrainer, 0), (trl.SFTTrainer, 1)):
        sft_trainer(build("llama"), ragged_examples(), tmp_path, cls=cls)
        assert send.call_count == reports


def test_the_manuals_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples.save(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        build("llama", vocab_size=70, num_hidden_layers=4),
        chat_tokenizer(range(70)),
    )
    namespace = {"AutoModelForCausalLM": transformers.AutoModelForCausalLM, "teach": teach}
    exec(examples.CHAT, namespace)
    assert isinstance(namespace["trainer"], transformers.Trainer)
    assert namespace["trainer"].state.global_step == 3
    exec(examples.SAVED_CHAT_TEACHER, namespace)
    assert namespace["trainer"].state.global_step == 3
    assert math.isfinite(namespace["trainer"].evaluate(namespace["taught"])["eval_distillation_loss"])
