"""Two real ranks, against one large batch in plain torch."""

import os
import tempfile
from functools import partial
from unittest import mock

import datasets
import pytest
import torch.nn.functional as F
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import xentw
from tests.support.ranks import call_on_ranks
from tests.transformers.models import (
    assert_same,
    batch_for,
    build,
    class_weight,
    outcome,
    padded,
    plain_loss,
    ragged_examples,
    rows_of,
    scored,
    token_weight,
    tokenizer,
)
from tests.transformers.test_log import plain_log, taught
from tests.transformers.test_trainer import TwoAhead
from tests.transformers.training import become_rank, examples_of, one_step, trainer_for
from xentw.transformers import head, model_loss, model_scores

pytestmark = pytest.mark.slow
TRAINED = ["gpt2", "t5", "bert-sequence", "lora-on-head"]
# The batch size and even_batches. Without it, 3 gives one rank fewer batches, and 8 gives it none.
EVALUATIONS = [(2, False), (3, False), (8, False), (2, True), (8, True)]
COLLATORS = {
    "padded": transformers.DataCollatorForSeq2Seq(tokenizer()),
    "joined": transformers.DataCollatorWithFlattening(),
}
# A stream's files, the batch size and the collator. With two files each rank reads one, and 3 gives one fewer batches.
STREAMS = [(1, 2, "padded"), (1, 3, "joined"), (1, 8, "padded"), (2, 3, "padded")]
TWO_AHEAD = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
# The modules that are sharded apart from the root, and whether the head is then fused.
LAYOUTS = {
    "root": ("llama", lambda model: [], True),
    "head": ("llama", lambda model: [model.lm_head], True),
    "norm and head": ("llama", lambda model: [[model.model.norm, model.lm_head]], True),
    "around the head": ("bert-masked", lambda model: [model.cls], False),
}


def prepared(name, **changes):
    batch = batch_for(name, 8)
    loss = xentw.CrossEntropyLoss(class_weight(), label_smoothing=0.1)
    return build(name, **changes), {**batch, "position_weight": token_weight(batch)}, loss


def train(name):
    model, batch, loss = prepared(name)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(model, batch, folder, {"loss": loss}, gradient_accumulation_steps=2, ddp_backend="gloo")
        evaluated = trainer.evaluate(examples_of(batch)[:7])["eval_loss"]  # 7, so that some are repeated to fill up
        return evaluated, one_step(trainer)


def shard(layout, rank):
    name, units, _ = LAYOUTS[layout]
    model, batch, loss = prepared(name, tie_word_embeddings=False)
    mesh = init_device_mesh("cpu", (2,))
    for unit in [*units(model), model]:
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    weight = batch["position_weight"] * class_weight()[batch["labels"].clamp(min=0)] * (batch["labels"] != -100)
    whole = weight[:, 1:].sum() if name == "llama" else weight.sum()
    for start in (4 * rank, 4 * rank + 2):
        (2 * model_loss(model, rows_of(batch, slice(start, start + 2)), loss, denominator=whole)).backward()
    found = {key: tensor.grad.full_tensor() for key, tensor in model.named_parameters() if tensor.grad is not None}
    return found, head._logged[model]


def log_under_a_teacher(folder, teacher_folder):
    """The teacher is loaded as under FSDP's cpu_ram_efficient_loading."""
    model, batch, options = taught("gpt2", 8)
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true"):
        options["teacher"] = transformers.AutoModelForCausalLM.from_pretrained(teacher_folder)
    trainer = trainer_for(model, batch, folder, options, gradient_accumulation_steps=2, ddp_backend="gloo")
    trainer.train()
    step, _summary = trainer.state.log_history
    return step


def evaluate_seven(folder, batch_size, even_batches):
    model, batch, options = taught("gpt2", 7)
    arguments = {"per_device_eval_batch_size": batch_size, "accelerator_config": {"even_batches": even_batches}}
    return trainer_for(model, batch, folder, options, ddp_backend="gloo", **arguments).evaluate()


def evaluate_joined(folder):
    options = {"data_collator": transformers.DataCollatorWithFlattening()}
    trainer = trainer_for(build("llama", use_cache=False), ragged_examples(7), folder, options, ddp_backend="gloo")
    return trainer.evaluate()["eval_loss"]


def evaluate_stream(folder, files, batch_size, collator):
    examples = datasets.Dataset.from_list(ragged_examples(7)).to_iterable_dataset(num_shards=files)
    arguments = {"per_device_eval_batch_size": batch_size, "accelerator_config": {"dispatch_batches": False}}
    options = {"data_collator": COLLATORS[collator]}
    trainer = trainer_for(build("llama", use_cache=False), examples, folder, options, ddp_backend="gloo", **arguments)
    return [trainer.evaluate()["eval_loss"] for _ in range(2)]


def train_two_ahead(folder, cls):
    return one_step(trainer_for(TwoAhead(), batch_for("gpt2"), folder, cls=cls, **TWO_AHEAD))


def score(wrapping, rank):
    model = build("llama")
    if wrapping == "ddp":
        wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    else:
        wrapped = fully_shard(model, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    for _ in range(2):  # DDP reports a gradient that it missed at the next forward.
        model.zero_grad()
        model_scores(wrapped, rows_of(batch_for("llama"), slice(2 * rank, 2 * rank + 2))).log_probs.mean().backward()
    return {
        name: tensor.grad if wrapping == "ddp" else tensor.grad.full_tensor()
        for name, tensor in model.named_parameters()
    }


def on_a_rank(teacher_folder, rank):
    become_rank(rank)
    results = {name: train(name) for name in TRAINED} | {layout: shard(layout, rank) for layout in LAYOUTS}
    results |= {wrapping: score(wrapping, rank) for wrapping in ("ddp", "fsdp")}
    with tempfile.TemporaryDirectory() as folder:
        results["log"] = log_under_a_teacher(folder, teacher_folder)
        results["joined"] = evaluate_joined(folder)
        results["two ahead"] = [train_two_ahead(folder, cls) for cls in (None, transformers.Trainer)]
        results |= {stream: evaluate_stream(folder, *stream) for stream in STREAMS}
        results |= {sizes: evaluate_seven(folder, *sizes) for sizes in EVALUATIONS}
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    teacher_folder = tmp_path_factory.mktemp("teacher")
    build("gpt2", seed=1).save_pretrained(teacher_folder)
    return call_on_ranks(partial(on_a_rank, teacher_folder))


def test_the_log_is_that_of_all_ranks_under_one_teacher(ranks):
    model, batch, options = taught("gpt2", 8)
    expected = plain_log("gpt2", model, options["teacher"], batch)
    for results in ranks:
        assert {key: results["log"][key] for key in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("sizes", EVALUATIONS)
def test_evaluation_gives_the_data_sets_mean(sizes, ranks):
    model, batch, options = taught("gpt2", 7)
    expected = plain_log("gpt2", model, options["teacher"], batch)
    for results in ranks:
        assert {key: results[sizes][f"eval_{key}"] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_examples_that_fill_up_a_joined_row_do_not_count(ranks):
    expected = plain_loss("llama", build("llama"), padded(ragged_examples(7))).item()
    assert [results["joined"] for results in ranks] == pytest.approx([expected, expected], rel=1e-5)


@pytest.mark.parametrize("stream", STREAMS)
def test_examples_that_fill_up_a_stream_do_not_count(stream, ranks):
    expected = plain_loss("llama", build("llama"), padded(ragged_examples(7))).item()
    for results in ranks:
        assert results[stream] == pytest.approx([expected, expected], rel=1e-5)


def test_a_model_with_another_loss_trains_as_under_stock(ranks):
    for results in ranks:
        assert_same(*results["two ahead"], 0)


@pytest.mark.parametrize("wrapping", ["ddp", "fsdp"])
def test_model_scores_has_the_gradient_of_all_ranks(wrapping, ranks):
    model, batch = build("llama"), batch_for("llama")
    logits, target, _, _ = scored("llama", model, batch)
    expected = outcome(model, -F.cross_entropy(logits, target, reduction="sum") / batch["labels"].numel())
    del expected["loss"]
    for results in ranks:
        assert_same(results[wrapping], expected)


def test_two_ranks_equal_one_large_batch(ranks, subtests):
    for name in TRAINED:
        with subtests.test(name):
            model, batch, _ = prepared(name)
            of_seven = plain_loss(name, model, rows_of(batch, slice(7)), class_weight(), 0.1).item()
            expected = outcome(model, plain_loss(name, model, batch, class_weight(), 0.1))
            for results in ranks:
                assert results[name][0] == pytest.approx(of_seven, rel=1e-5)
                assert_same(results[name][1], expected)
    for layout, (name, _, fused) in LAYOUTS.items():
        with subtests.test(layout):
            model, batch, _ = prepared(name, tie_word_embeddings=False)
            expected = outcome(model, plain_loss(name, model, batch, class_weight(), 0.1))
            del expected["loss"]
            for results in ranks:
                found, (message,) = results[layout]
                assert_same(found, expected)
                assert ("is fused" in message) == fused
