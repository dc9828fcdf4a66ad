import pytest
import transformers

from tests.transformers.models import batch_for, build
from tests.transformers.training import trainer_for
from xentw._compat.transformers import TrainerHooks


class Hooked(TrainerHooks):
    def extra_columns(self):
        return ["kept"]

    def loader_collator(self, collator, *, is_training):
        return lambda examples: {**collator(examples), "is_training": is_training}


def test_the_loaders_keep_the_columns_and_call_the_collator(tmp_path):
    batch = batch_for("gpt2")
    trainer = trainer_for(build("gpt2"), batch | dict.fromkeys(("kept", "lost"), batch["labels"]), tmp_path, cls=Hooked)
    collator = trainer.data_collator
    for loader, is_training in ((trainer.get_train_dataloader(), True), (trainer.get_eval_dataloader(), False)):
        found = next(iter(loader))
        assert set(found) == {*batch, "kept", "is_training"}
        assert found["is_training"] == is_training
    assert trainer.data_collator is collator


@pytest.mark.parametrize("takes_a_count", [False, True])
@pytest.mark.parametrize("count", [None, 5])
@pytest.mark.parametrize("is_scaled", [None, False, True])
def test_it_knows_what_a_training_step_divides_by(takes_a_count, count, is_scaled, tmp_path):
    trainer = trainer_for(build("gpt2"), batch_for("gpt2"), tmp_path, cls=Hooked)
    trainer.model_accepts_loss_kwargs = takes_a_count
    trainer.loss_is_scaled_for_ga = is_scaled
    trainer.current_gradient_accumulation_steps = 4
    trainer.compute_loss = lambda model, *_, **__: model.lm_head.weight.sum() * 0 + 1
    assert trainer.training_step(trainer.model, batch_for("gpt2"), count) == 1 / trainer.accumulation_divisor(count)


def test_a_renamed_method_is_reported(tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_get_dataloader")
    with pytest.raises(RuntimeError, match="has no _get_dataloader"):
        trainer_for(build("gpt2"), batch_for("gpt2"), tmp_path)
