"""What the trainers log, and which checkpoint they take for the best."""

import math
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

import xentw
from tests.transformers.models import batch_for, build, class_weight, plain_loss, rows_of, scored, token_weight
from tests.transformers.test_unseen_models import Unseen, flat_loss
from tests.transformers.training import examples_of, trainer_for

PACKAGE = Path(xentw.__file__).parent


def plain_log(name, model, teacher, batch):
    logits, target, position_weight, _ = scored(name, model, batch)
    taught, _, _, _ = scored(name, teacher, batch)
    kept = target != -100
    weight = position_weight * class_weight()[target.clamp(min=0)] * kept
    divergence = F.kl_div(logits.log_softmax(-1), taught.softmax(-1), reduction="none").sum(-1)
    log = {
        "nll_loss": F.cross_entropy(logits, target),
        "token_accuracy": (logits.argmax(-1) == target)[kept].float().mean(),
        "xent_loss": plain_loss(name, model, batch, class_weight(), 0.1),
        "distillation_loss": divergence @ weight / weight.sum(),
    }
    log["loss"] = (log["xent_loss"] + log["distillation_loss"]) / 2
    return {key: value.item() for key, value in log.items()}


def taught(name, rows):
    """A third of the labels are the model's own predictions."""
    model, batch = build(name), batch_for(name, rows)
    predicted = model(**batch).logits.argmax(-1)
    if name == "gpt2":
        predicted = predicted.roll(1, 1)
    batch["labels"][::3] = torch.where(batch["labels"] == -100, -100, predicted)[::3]
    options = {"loss": xentw.CrossEntropyLoss(class_weight(), label_smoothing=0.1), "teacher": build(name, seed=1)}
    return model, {**batch, "position_weight": token_weight(batch)}, options


@pytest.mark.parametrize("name", ["gpt2", "bert-sequence"])
def test_training_and_evaluation_log_each_term(name, tmp_path):
    model, batch, options = taught(name, 7)
    expected = plain_log(name, model, options["teacher"], batch)
    assert 0 < expected["token_accuracy"] < 1
    trainer = trainer_for(model, batch, tmp_path, options, gradient_accumulation_steps=4, max_steps=2)
    trainer.train()
    *steps, _summary = trainer.state.log_history
    assert len(steps) == 2
    for step in steps:
        assert {key: step[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    metrics = trainer.evaluate()
    assert {key: metrics[f"eval_{key}"] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_the_terms_add_up_to_the_loss_over_several_updates(tmp_path):
    model, batch, options = taught("gpt2", 12)
    trainer = trainer_for(model, batch, tmp_path, options, gradient_accumulation_steps=2, max_steps=3, logging_steps=3)
    trainer.train()
    step, _summary = trainer.state.log_history
    assert step["loss"] == pytest.approx((step["xent_loss"] + step["distillation_loss"]) / 2, abs=1e-4)


def test_no_value_is_read_between_logging_steps(tmp_path, monkeypatch):
    """On a GPU each would make the host wait."""
    model, batch, options = taught("gpt2", 4)
    trainer = trainer_for(model, batch, tmp_path, options, gradient_accumulation_steps=2, max_steps=4, logging_steps=4)
    reads = set()

    def spy(owner, name):
        original = getattr(owner, name)

        def read(*arguments):
            caller = Path(sys._getframe(1).f_code.co_filename)
            if caller.is_relative_to(PACKAGE / "transformers") and caller.name != "collating.py":
                reads.add(trainer.state.global_step)
            return original(*arguments)

        monkeypatch.setattr(owner, name, read)

    for name in ("__bool__", "__float__", "__int__", "item", "tolist"):
        spy(torch.Tensor, name)
    spy(torch, "equal")
    trainer.train()
    assert reads == {0, 4}


def test_a_fault_of_a_later_batch_stops_the_run(tmp_path):
    model, batch = Unseen(score=lambda logits, labels: flat_loss(logits, labels, ignore_index=1)), batch_for("gpt2", 8)
    batch["labels"] = batch["labels"].clamp(min=2)
    batch["labels"][-1, 0] = 1
    options = {"loss": xentw.CrossEntropyLoss()}
    trainer = trainer_for(model, batch, tmp_path, options, gradient_accumulation_steps=2, max_steps=2, logging_steps=10)
    trainer._get_train_sampler = torch.utils.data.SequentialSampler
    with pytest.raises(ValueError, match="the mean over batches would be wrong"):
        trainer.train()
    assert trainer.state.global_step == 2


class Evaluating(transformers.TrainerCallback):
    """Sets the head's scale before each evaluation."""

    def __init__(self, scales):
        self.scales = scales

    def on_step_end(self, args, state, control, model, **_):
        model.lm_head.weight.data = build("llama").lm_head.weight.data * self.scales[state.global_step - 1]


def best_of(folder, scales, resume=None, **arguments):
    """The labels are the model's own predictions: a sharper head has less nll_loss, but more of a smoothed loss."""
    model, batch = build("llama"), batch_for("llama")
    batch["labels"] = model(**batch).logits.argmax(-1).roll(1, 1)
    options = {"loss": xentw.CrossEntropyLoss(label_smoothing=0.5), "callbacks": [Evaluating(scales)]}
    saving = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    trainer = trainer_for(model, batch, folder, options, max_steps=len(scales), **saving, **arguments)
    trainer.train(resume)
    return trainer


@pytest.mark.parametrize(("metric", "best"), [("loss", "checkpoint-1"), ("nll_loss", "checkpoint-2")])
def test_the_best_checkpoint_is_chosen_by_the_metric_that_was_named(metric, best, tmp_path):
    trainer = best_of(tmp_path, [1, 5], metric_for_best_model=metric)
    assert Path(trainer.state.best_model_checkpoint).name == best
    trainer = best_of(tmp_path, [1, 5, 2], resume=True, metric_for_best_model=metric)
    assert Path(trainer.state.best_model_checkpoint).name == best


def test_a_run_that_chose_by_nll_is_not_resumed_by_the_loss(tmp_path):
    best_of(tmp_path, [1], metric_for_best_model="nll_loss")
    with pytest.raises(ValueError, match='set metric_for_best_model="nll_loss"'):
        best_of(tmp_path, [1, 5], resume=True)


def by_row(logits, labels):
    return sum(flat_loss(logits[row], labels[row]) for row in range(len(labels))) / len(labels)


def with_a_second_head(logits, labels):
    return flat_loss(logits, labels) + flat_loss(logits[:, :-1], labels[:, 1:])


@pytest.mark.parametrize("score", [by_row, with_a_second_head])
def test_each_label_is_logged_once_by_the_first_cross_entropy_that_scores_it(score, tmp_path):
    model, batch = Unseen(score=score), batch_for("gpt2")
    expected = Unseen()(**batch)["loss"].item()
    trainer = trainer_for(model, batch, tmp_path, gradient_accumulation_steps=2)
    trainer.train()
    assert trainer.state.log_history[0]["nll_loss"] == pytest.approx(expected, rel=1e-5)
    assert trainer.evaluate()["eval_nll_loss"] == pytest.approx(expected, rel=1e-5)


def test_no_labels_are_no_best_loss(tmp_path, said):
    batch = batch_for("gpt2")
    saving = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    trainer = trainer_for(build("gpt2"), batch, tmp_path, **saving)
    trainer.eval_dataset = examples_of({**batch, "labels": torch.full((4, 6), -100)})
    trainer.train()
    assert trainer.state.best_model_checkpoint is None
    metrics = trainer.evaluate()
    assert math.isnan(metrics["eval_loss"])
    assert math.isnan(metrics["eval_nll_loss"])
    assert "eval_loss is NaN, since every label of the data set is ignored (-100)" in said()


def test_the_users_own_metric_keeps_its_name(tmp_path):
    options = {"compute_metrics": lambda found: {"token_accuracy": 7.0}}
    trainer = trainer_for(build("gpt2"), rows_of(batch_for("gpt2"), slice(2)), tmp_path, options)
    assert trainer.evaluate()["eval_token_accuracy"] == 7


def test_a_search_still_minimises_the_loss(tmp_path, monkeypatch):
    def search(trainer, hp_space, compute_objective):
        metrics = trainer.evaluate()
        metrics.pop("eval_model_preparation_time", None)
        return compute_objective(metrics), metrics["eval_loss"]

    monkeypatch.setattr(transformers.Trainer, "hyperparameter_search", search)
    objective, loss = trainer_for(build("gpt2"), batch_for("gpt2"), tmp_path).hyperparameter_search()
    assert objective == loss
