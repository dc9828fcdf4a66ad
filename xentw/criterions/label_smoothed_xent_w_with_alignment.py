"""Guided alignment (Garg et al., 2019): `--criterion label_smoothed_xent_w_with_alignment`.

Each target token that has links adds `alignment_lambda` times the mean of `-log attention` over those links.
Attention is floored at 1e-20, so the loss stays finite. A batch without links logs an `alignment_loss` of 0.
"""

from dataclasses import dataclass

import torch
from fairseq.criterions import register_criterion
from fairseq.data import FairseqDataset
from fairseq.tasks import FairseqTask
from torch import Tensor

from xentw import LossOutput
from xentw.checks import check_number
from xentw.corpora.settings import train_subset
from xentw.criterions import Batch, LabelSmoothedXentWConfig, LabelSmoothedXentWCriterion, Terms, flag
from xentw.criterions.model_output.running import NetOutput
from xentw.criterions.refusing import Refusal
from xentw.kernels.arithmetic import floored_log

_SENTENCES_TO_TRY = 1000  # of a dataset that does not say whether it has links
_HOW_TO_GET_LINKS = "binarise the data with --align-suffix, and train with --task translation --load-alignments"


@dataclass
class LabelSmoothedXentWWithAlignmentConfig(LabelSmoothedXentWConfig):
    alignment_lambda: float = flag(0.05, "add this times the mean of -log attention over each target token's links")


@register_criterion("label_smoothed_xent_w_with_alignment", dataclass=LabelSmoothedXentWWithAlignmentConfig)
class LabelSmoothedXentWWithAlignmentCriterion(LabelSmoothedXentWCriterion):
    """As with the stock criterion, the logged `loss` leaves the term out, and `alignment_loss` is without lambda."""

    resumes_from = ("LabelSmoothedCrossEntropyCriterionWithAlignment", "LabelSmoothedCrossEntropyCriterion")
    terms = ("alignment_loss",)

    def __init__(self, cfg: LabelSmoothedXentWWithAlignmentConfig, task: FairseqTask) -> None:
        check_number("--alignment-lambda", cfg.alignment_lambda)
        if not getattr(getattr(task, "cfg", None), "load_alignments", True):
            raise ValueError("guided alignment needs --load-alignments, and data binarised with --align-suffix")
        super().__init__(cfg, task)
        self.alignment_lambda = cfg.alignment_lambda

    def check_first_batch(self, batch: Batch) -> None:
        super().check_first_batch(batch)
        if not self.alignment_lambda or batch.sample.get("alignments") is not None:
            return
        # fairseq says nothing when --load-alignments finds no file. But links may be rare, so one batch proves nothing.
        split = train_subset(self.cfg, self.task)
        if not _has_links(self.task.datasets.get(split)):
            raise Refusal(f"guided alignment would do nothing, since {split} has no links: {_HOW_TO_GET_LINKS}")

    def evaluate(self, batch: Batch) -> tuple[LossOutput, Terms]:
        outcome, terms = super().evaluate(batch)
        term = outcome.loss.new_zeros(batch.target.shape)
        links = batch.sample.get("alignments")
        if links is not None:
            term = _alignment_loss(_attention(batch.net_output), links).to(term.dtype)
        if batch.position_weight is not None:
            term = term * batch.position_weight.to(term.dtype)
        term = term.masked_fill(batch.target == self.padding_idx, 0)
        loss = outcome.loss + self.alignment_lambda * (term.sum() if batch.reduce else term)
        return outcome._replace(loss=loss), terms | {"loss": outcome.loss, "alignment_loss": term}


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
            "the model returns no attention to guide: use --arch transformer_align, with an --alignment-layer below"
            " --decoder-layers"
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
