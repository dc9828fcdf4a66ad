"""Joint CTC and attention training (Kim et al., 2017): `--criterion label_smoothed_xent_w_with_ctc`.

Each sentence adds `ctc_weight` times the CTC loss of its target under the encoder's own head, with class 0 as the
blank. A target that is too long for its audio adds nothing. Under weights for each token, the term gets their mean.

A tag that `--ignore-prefix-size` hides from the decoder's loss stays in the CTC target, as in fairseq. It counts in the
divisor only under `--smoothing-convention fairseq`, so under the others the losses for each token are a little higher.

This file uses public names alone, so it can be copied into a `--user-dir` as the start of another criterion.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from fairseq.criterions import register_criterion
from fairseq.models import BaseFairseqModel
from fairseq.models.speech_to_text import S2TTransformerModel
from fairseq.tasks import FairseqTask
from torch import Tensor, nn

from xentw import LossOutput
from xentw.criterions import Batch, LabelSmoothedXentWConfig, LabelSmoothedXentWCriterion, Terms, flag


@dataclass
class LabelSmoothedXentWWithCtcConfig(LabelSmoothedXentWConfig):
    ctc_weight: float = flag(1.0, "add this times the CTC loss of the encoder's output; above 0, the model gets a head")


@register_criterion("label_smoothed_xent_w_with_ctc", dataclass=LabelSmoothedXentWWithCtcConfig)
class LabelSmoothedXentWWithCtcCriterion(LabelSmoothedXentWCriterion):
    """As in fairseq's `label_smoothed_cross_entropy_with_ctc`, `ctc_loss` is logged with its weight, within `loss`."""

    resumes_from = ("LabelSmoothedCrossEntropyWithCtcCriterion",)
    terms = ("ctc_loss",)

    def __init__(self, cfg: LabelSmoothedXentWWithCtcConfig, task: FairseqTask) -> None:
        if not 0 <= cfg.ctc_weight < math.inf:
            raise ValueError(f"--ctc-weight must be finite and at least 0, not {cfg.ctc_weight}")
        super().__init__(cfg, task)
        self.ctc_weight = cfg.ctc_weight

    def forward(self, model: BaseFairseqModel, sample: dict[str, Any], reduce: bool = True) -> Any:
        head = getattr(getattr(model, "encoder", None), "ctc_proj", None)
        if head is None or not self.ctc_weight:
            return super().forward(model, sample, reduce)

        # The head runs after the model's own call. --find-unused-parameters looks for parameters in that call's output.
        def show_head(_encoder: nn.Module, _inputs: object, output: dict[str, list[Tensor]]) -> None:
            output["ctc_head"] = [parameter.view_as(parameter) for parameter in head.parameters()]

        with model.encoder.register_forward_hook(show_head):
            return super().forward(model, sample, reduce)

    def evaluate(self, batch: Batch) -> tuple[LossOutput, Terms]:
        outcome, terms = super().evaluate(batch)
        if not self.ctc_weight:
            return outcome, terms | {"ctc_loss": outcome.loss.new_zeros(())}

        # A sentence's targets share its CTC loss evenly, so that their data and corpus weights apply to it.
        kept = batch.target != self.padding_idx
        shares = kept / kept.sum(1, keepdim=True).clamp(min=1)  # sentences x time
        if batch.position_weight is not None:
            shares = shares * batch.position_weight.float()
        term = self.ctc_weight * _ctc_losses(batch).unsqueeze(1) * shares
        loss = outcome.loss + (term.sum() if batch.reduce else term)
        return outcome._replace(loss=loss), terms | {"ctc_loss": term}

    def count_targets(self, model: BaseFairseqModel, sample: dict[str, Any], kept: Tensor) -> int | Tensor:
        # CTC spells out a language tag too. To log what fairseq's criterion logs, count the tag as that does.
        if self.cross_entropy.convention == "fairseq":
            return sample["ntokens"]
        return super().count_targets(model, sample, kept)


def _ctc_losses(batch: Batch) -> Tensor:
    """One loss a sentence, in nats."""
    model = batch.model
    if not _has_ctc_head(model):
        # For any other kind of error, fairseq's trainer writes a crash checkpoint.
        raise RuntimeError(
            "--ctc-weight needs a model with a CTC head: use --task speech_to_text and an --arch of the"
            " s2t_transformer family. Under Hydra, give the model the key ctc_weight too."
        )
    log_probs, frames = model.get_ctc_output(batch.net_output, batch.sample)  # time x sentences x classes
    labels, lengths = model.get_ctc_target(batch.sample)  # padded on the right
    return F.ctc_loss(log_probs, labels, frames, lengths, reduction="none", zero_infinity=True)


def _has_ctc_head(model: BaseFairseqModel) -> bool:
    if not hasattr(model, "get_ctc_output"):
        return False
    # The speech transformer and its subclasses have that method, whether or not their encoder has the head.
    if model.get_ctc_output.__func__ is S2TTransformerModel.get_ctc_output:
        return getattr(model.encoder, "ctc_proj", None) is not None
    return True
