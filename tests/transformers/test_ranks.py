"""Two real ranks, against one large batch in plain torch."""

import os
import tempfile

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import xentw
from tests.support.ranks import call_on_ranks
from tests.transformers.models import (
    assert_same,
    batch_for,
    build,
    class_weight,
    outcome,
    plain_loss,
    rows_of,
    token_weight,
)
from tests.transformers.training import examples_of, one_step, trainer_for
from xentw.transformers import head, model_loss

pytestmark = pytest.mark.slow
TRAINED = ["gpt2", "t5", "bert-sequence", "lora-on-head"]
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


def on_a_rank(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    return {name: train(name) for name in TRAINED} | {layout: shard(layout, rank) for layout in LAYOUTS}


def test_two_ranks_equal_one_large_batch(subtests):
    """One test, so that the ranks start once however the tests are spread over workers."""
    ranks = call_on_ranks(on_a_rank)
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
