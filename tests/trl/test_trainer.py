import copy
import math
import warnings

import datasets
import peft
import pytest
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
)
from tests.transformers.training import one_step, taught_by
from tests.trl.training import chat_tokenizer, chats, log_of, sft_trainer
from xentw.transformers import model_loss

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
    for data, options in ((taught_by(teacher, rows, CLASSES), {}), (rows, {"teacher": teacher})):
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


def test_case_87_no_labels_give_nan(tmp_path):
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


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples.save("HuggingFaceTB/SmolLM2-135M-Instruct", build("llama"), chat_tokenizer())
    namespace = {}
    exec(examples.CHAT, namespace)
    assert isinstance(namespace["trainer"], transformers.Trainer)
    assert namespace["trainer"].state.global_step == 3
