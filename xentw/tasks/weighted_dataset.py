"""A translation dataset whose batches carry `position_weight`."""

import numpy as np
import torch
from fairseq.data import BaseWrapperDataset, LanguagePairDataset

from xentw.corpora.naming import Collated
from xentw.weights.store import DataWeights


class WeightedPairDataset(BaseWrapperDataset):
    """Adds `position_weight` to each batch: batch x 1 for sentence weights, and the target's shape for token weights.

    `weights[i]` is the vector for `dataset[i]`. The collater reorders its samples, so rows are matched by the ids that
    it returns. The weights are float64, the one floating type that --fp16 and --bf16 do not round.
    """

    def __init__(self, dataset: LanguagePairDataset, weights: DataWeights, per_token: bool) -> None:
        super().__init__(dataset)
        self.weights = weights
        self.per_token = per_token
        self.src, self.tgt = dataset.src, dataset.tgt  # fairseq-generate reads these for --replace-unk

    def collater(self, samples: list[object], **options: object) -> Collated:
        batch = self.dataset.collater(samples, **options)
        if not batch:
            return batch
        width = batch["target"].shape[1] if self.per_token else 1
        position_weight = np.zeros((len(batch["id"]), width))
        for row, index in zip(position_weight, batch["id"].tolist(), strict=True):
            # By length, not by looking for pad: a literal `<pad>` in the text has pad's index too.
            weights = self.weights[index]
            start = width - len(weights) if self.dataset.left_pad_target else 0
            row[start : start + len(weights)] = weights
        batch["position_weight"] = torch.from_numpy(position_weight)
        return batch

    def num_tokens_vec(self, indices: np.ndarray) -> np.ndarray:
        return self.dataset.num_tokens_vec(indices)
