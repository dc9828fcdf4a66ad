"""The criterion `label_smoothed_xent_w_with_alignment`: guided alignment (Garg et al., 2019)."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from fairseq.criterions import register_criterion
from torch import Tensor

from xentw import LossOutput
from xentw.checks import check_number
from xentw.criterions.base import Batch, Sample, Terms
from xentw.criterions.config import LabelSmoothedXentWConfig
from xentw.criterions.flags import flag
from xentw.criterions.label_smoothed_xent_w import LabelSmoothedXentWCriterion
from xentw.kernels.arithmetic import floored_log

logger = logging.getLogger("xentw")


@dataclass
class LabelSmoothedXentWWithAlignmentConfig(LabelSmoothedXentWConfig):
    alignment_lambda: float = flag(0.05, "weight of the alignment loss")


@register_criterion("label_smoothed_xent_w_with_alignment", dataclass=LabelSmoothedXentWWithAlignmentConfig)
class LabelSmoothedXentWWithAlignmentCriterion(LabelSmoothedXentWCriterion):
    """Adds, for each linked target token, `alignment_lambda` times the mean of `-log attention` over its links.

    As with the stock criterion, the logged `loss` leaves that term out, and `alignment_loss` is logged without lambda.
    """

    resumes_from = ("LabelSmoothedCrossEntropyCriterionWithAlignment", "LabelSmoothedCrossEntropyCriterion")
    terms = ("alignment_loss",)

    def __init__(self, cfg: LabelSmoothedXentWWithAlignmentConfig, task: Any) -> None:
        super().__init__(cfg, task)
        check_number("--alignment-lambda", cfg.alignment_lambda)
        if not getattr(getattr(task, "cfg", None), "load_alignments", True):
            raise ValueError("guided alignment needs --load-alignments, and data binarised with --align-suffix")
        self.alignment_lambda = cfg.alignment_lambda
        self._has_seen_a_batch = False

    def evaluate(self, batch: Batch) -> tuple[LossOutput, Terms]:
        outcome, _ = super().evaluate(batch)
        has_links = batch.sample.get("alignments") is not None
        if self.training and not self._has_seen_a_batch:
            self._has_seen_a_batch = True
            if not has_links:  # fairseq says nothing when --load-alignments finds no file
                logger.warning("the first batch has no links: was the data binarised with --align-suffix?")

        term = outcome.loss.new_zeros(batch.target.shape)
        if has_links:
            term = _alignment_loss(_attention(batch.output.net_output), batch.sample).to(term.dtype)
        if batch.position_weight is not None:
            term = term * batch.position_weight.to(term.dtype)
        term = term.masked_fill(batch.target == self.padding_idx, 0)
        loss = outcome.loss + self.alignment_lambda * (term.sum() if batch.reduce else term)
        return outcome._replace(loss=loss), {"loss": outcome.loss, "alignment_loss": term}


def _attention(net_output: Any) -> Tensor:
    extra = net_output[1]
    layers = extra.get("attn") if isinstance(extra, dict) else None
    if not isinstance(layers, list) or layers[0] is None:
        # For any other kind of error, fairseq's trainer writes a crash checkpoint.
        raise RuntimeError(
            "the model returns no attention to guide: use --arch transformer_align, with an --alignment-layer below"
            " --decoder-layers"
        )
    return layers[0]


def _alignment_loss(attention: Tensor, sample: Sample) -> Tensor:
    """The loss of each target position, batch x target, from attention that is batch x target x source."""
    batch, target_length, source_length = attention.shape
    # fairseq's collater has added the padding to both indices, and counts target positions through the whole batch.
    sources, positions = sample["alignments"].long().unbind(dim=1)
    linked = attention.reshape(-1, source_length)[positions, sources]
    linked = linked.to(torch.promote_types(linked.dtype, torch.float32))
    # `align_weights` holds the same shares, but --fp16 and --bf16 round them.
    links = linked.new_zeros(batch * target_length).index_add(0, positions, torch.ones_like(linked))
    losses = torch.zeros_like(links).index_add(0, positions, -floored_log(linked))
    return (losses / links.clamp(min=1)).view(batch, target_length)
