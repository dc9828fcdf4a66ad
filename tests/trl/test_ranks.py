"""Two real ranks."""

import tempfile

import pytest
import trl

import xentw
from tests.support.ranks import call_on_ranks
from tests.transformers.models import assert_same, build, class_weight, outcome, padded, plain_loss
from tests.transformers.training import become_rank, one_step
from tests.trl.test_trainer import TRAINING, assert_logs_alike, weighted_examples
from tests.trl.training import chats, log_of, sft_trainer
from xentw.trl import SFTTrainer

pytestmark = pytest.mark.slow


def on_a_rank(rank):
    become_rank(rank)
    with tempfile.TemporaryDirectory() as folder:
        packed = {"packing": True, "max_length": 24, "assistant_only_loss": True, "ddp_backend": "gloo"}
        packed["dataloader_drop_last"] = True  # TRL's log leaves out some ranks of a last batch that is not full.
        results = {
            name: log_of(sft_trainer(build("mixtral"), chats(24), folder, cls=cls, **TRAINING, **packed))
            for name, cls in (("ours", SFTTrainer), ("theirs", trl.SFTTrainer))
        }
        options = {"loss": xentw.CrossEntropyLoss(class_weight(), label_smoothing=0.1)}
        joined = {"padding_free": True, "max_length": None, "per_device_eval_batch_size": 2, "ddp_backend": "gloo"}
        trainer = sft_trainer(
            build("llama"), weighted_examples(), folder, options, per_device_train_batch_size=3, **joined
        )
        return results | {"step": one_step(trainer), "eval_loss": trainer.evaluate()["eval_loss"]}


def test_two_ranks_have_trls_log_and_one_batchs_mean():
    model = build("llama")
    expected = outcome(model, plain_loss("llama", model, padded(weighted_examples()), class_weight(), 0.1))
    for results in call_on_ranks(on_a_rank):
        assert_logs_alike(results["ours"], results["theirs"])
        assert_same(results["step"], expected)
        assert results["eval_loss"] == pytest.approx(expected["loss"].item(), rel=1e-5)
