"""Guided alignment (Garg et al., 2019): `--alignment-lambda`.

Each target token that has links adds `alignment_lambda` times the mean of `-log attention` over those links.
Attention is floored at 1e-20, so the loss stays finite. As with the stock criterion, the logged `loss` leaves the term
out, and `alignment_loss` is without lambda. A batch without links logs 0.
"""

from dataclasses import dataclass

import torch
from fairseq.data import FairseqDataset
from fairseq.dataclass import FairseqDataclass
from fairseq.tasks import FairseqTask
from torch import Tensor

from xentw.checks import check_number
from xentw.corpora.settings import Flags, train_subset
from xentw.criterions.batch import Batch
from xentw.criterions.flags import flag
from xentw.criterions.model_output.running import NetOutput
from xentw.criterions.refusing import Refusal
from xentw.kernels.arithmetic import floored_log

HELP = "guided alignment: add this times the mean of -log attention over each target token's links"

_SENTENCES_TO_TRY = 1000  # of a dataset that does not say whether it has links
_HOW_TO_GET_LINKS = "binarise the data with --align-suffix, and train with --task translation --load-alignments"


@dataclass
class AlignmentConfig(FairseqDataclass):
    """The flag of guided alignment."""

    alignment_lambda: float = flag(0.0, HELP)


class AlignmentTerm:
    """Scores the attention that the model returns beside its logits."""

    config = AlignmentConfig
    switch = "alignment_lambda"
    logged = ("alignment_loss",)

    def __init__(self, cfg: Flags, task: FairseqTask) -> None:
        self.weight = cfg.alignment_lambda
        check_number("--alignment-lambda", self.weight)
        if not getattr(getattr(task, "cfg", None), "load_alignments", True):
            raise ValueError("--alignment-lambda needs --load-alignments, and data binarised with --align-suffix")
        self._task = task
        self._split = train_subset(cfg, task)

    def check_first_batch(self, batch: Batch) -> None:
        if not self.weight or batch.sample.get("alignments") is not None:
            return
        # fairseq says nothing when --load-alignments finds no file. But links may be rare, so one batch proves nothing.
        if not _has_links(self._task.datasets.get(self._split)):
            raise Refusal(f"--alignment-lambda would do nothing, since {self._split} has no links: {_HOW_TO_GET_LINKS}")

    def losses(self, batch: Batch, kept: Tensor, dtype: torch.dtype) -> Tensor:
        """Of the `kept` targets, without lambda."""
        links = batch.sample.get("alignments")
        if links is None:
            return torch.zeros((), dtype=dtype, device=kept.device)
        losses = _alignment_loss(_attention(batch.net_output), links).to(dtype)
        if batch.position_weight is not None:
            losses = losses * batch.position_weight.to(dtype)
        return batch.reduced(torch.where(kept, losses, 0))


def _has_links(dataset: FairseqDataset | None) -> bool:
    if dataset is None:
        return False
    inner = dataset
    while not hasattr(inner, "align_dataset") and hasattr(inner, "dataset"):
        inner = inner.dataset
    if hasattr(inner, "align_dataset"):
        return inner.align_dataset is not None and bool(inner.align_dataset.sizes.any())
    stride = max(len(dataset) // _SENTENCES_TO_TRY, 1)
    batches = (dataset.collater([dataset[index]]) for index in range(0, len(dataset), stride))
    return any(batch.get("alignments") is not None for batch in batches)


def _attention(net_output: NetOutput) -> Tensor:
    extra = net_output[1]
    layers = extra.get("attn") if isinstance(extra, dict) else None
    if not isinstance(layers, list) or layers[0] is None:
        raise Refusal(
            "--alignment-lambda needs attention to guide, and the model returns none: use --arch transformer_align,"
            " with an --alignment-layer below --decoder-layers"
        )
    return layers[0]


def _alignment_loss(attention: Tensor, links: Tensor) -> Tensor:
    """The loss of each target position, batch x target, from attention that is batch x target x source."""
    batch, target_length, source_length = attention.shape
    # fairseq's collater has added the padding to both indices, and counts target positions through the whole batch.
    sources, positions = links.long().unbind(dim=1)
    linked = attention.reshape(-1, source_length)[positions, sources]
    linked = linked.to(torch.promote_types(linked.dtype, torch.float32))
    # The batch's `align_weights` hold the same shares, but --fp16 and --bf16 round them.
    counts = linked.new_zeros(batch * target_length).index_add(0, positions, torch.ones_like(linked))
    losses = torch.zeros_like(counts).index_add(0, positions, -floored_log(linked))
    return (losses / counts.clamp(min=1)).view(batch, target_length)
