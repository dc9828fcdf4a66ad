"""A `--user-dir` with the task `awkward_batches`: one batch is all padding, and one has only zero weights."""

import torch
from fairseq.data import BaseWrapperDataset
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask


class AwkwardDataset(BaseWrapperDataset):
    def collater(self, samples):
        batch = self.dataset.collater(samples)
        if batch:
            ids = batch["id"].tolist()
            by_length = self.dataset.src_sizes.argsort(kind="stable")
            batch["position_weight"] = (1 + batch["id"] % 3).double().unsqueeze(1) / 2
            if by_length[0] in ids:
                batch["target"] = torch.full_like(batch["target"], self.dataset.tgt_dict.pad())
                batch["ntokens"] = 0
            elif by_length[-1] in ids:
                batch["position_weight"].zero_()
        return batch


@register_task("awkward_batches", dataclass=TranslationConfig)
class AwkwardBatchesTask(TranslationTask):
    def load_dataset(self, split, **options):
        super().load_dataset(split, **options)
        self.datasets[split] = AwkwardDataset(self.datasets[split])
