from tests.transformers.models import build
from tests.trl.training import chats, sft_trainer
from xentw._compat.trl import SFTHooks


def test_each_data_set_is_prepared_through_the_hook(tmp_path):
    class FirstTwo(SFTHooks):
        def prepared(self, examples, args, packing, prepare):
            return prepare(examples, args, packing).select(range(2))

    trainer = sft_trainer(build("llama"), chats(), tmp_path, cls=FirstTwo)
    trainer.check_private_methods()
    for data in (trainer.train_dataset, trainer.eval_dataset):
        assert len(data) == 2
        assert "labels" in data.column_names
