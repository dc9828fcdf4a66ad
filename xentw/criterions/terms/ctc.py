"""Joint CTC and attention training (Kim et al., 2017): `--ctc-weight`.

Each sentence adds `ctc_weight` times the CTC loss of its target under the encoder's own head, with class 0 as the
blank. A target that is too long for its audio adds nothing. Under weights for each token, the term gets their mean.
As in fairseq's `label_smoothed_cross_entropy_with_ctc`, `ctc_loss` is logged with its weight, within `loss`.

A tag that `--ignore-prefix-size` hides from the decoder's loss stays in the CTC target, as in fairseq. It counts in the
divisor only under `--smoothing-convention fairseq`, so under the others the losses for each token are a little higher.
"""

import contextlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel
from fairseq.models.speech_to_text import S2TTransformerModel
from fairseq.tasks import FairseqTask
from torch import Tensor, nn

from xentw.checks import check_number
from xentw.corpora.settings import Flags
from xentw.criterions.batch import Batch
from xentw.criterions.flags import flag
from xentw.criterions.refusing import Refusal

HELP = "add this times the CTC loss of the encoder's output; above 0, a speech transformer gets a head for it"

_BLANK = 0


@dataclass
class CtcConfig(FairseqDataclass):
    """The flag of joint CTC."""

    ctc_weight: float = flag(0.0, HELP)


class CtcTerm:
    """Scores the encoder's output, which the model returns beside its logits."""

    config = CtcConfig
    switch = "ctc_weight"
    logged = ("ctc_loss",)

    def __init__(self, cfg: Flags, task: FairseqTask) -> None:
        self.weight = cfg.ctc_weight
        check_number("--ctc-weight", self.weight)

    def showing_head(self, model: BaseFairseqModel) -> contextlib.AbstractContextManager[object]:
        """A block within which the encoder's output holds the CTC head's parameters.

        The head runs after the model's own call, in whose output --find-unused-parameters looks for those in use.
        """
        head = getattr(getattr(model, "encoder", None), "ctc_proj", None)
        if head is None or not self.weight:
            return contextlib.nullcontext()

        def show_head(_encoder: nn.Module, _inputs: object, output: dict[str, list[Tensor]]) -> None:
            output["ctc_head"] = [parameter.view_as(parameter) for parameter in head.parameters()]

        return model.encoder.register_forward_hook(show_head)

    def losses(self, batch: Batch, kept: Tensor) -> Tensor:
        """With the weight. The `kept` targets of a sentence share its loss evenly, so that their own weights apply."""
        if not self.weight:
            return torch.zeros((), device=kept.device)
        of_sentences = _ctc_losses(batch)
        shares = kept / kept.sum(1, keepdim=True).clamp(min=1)
        if batch.position_weight is not None:
            shares = shares * batch.position_weight.float()
        return batch.reduced(self.weight * of_sentences.unsqueeze(1) * shares)


def _ctc_losses(batch: Batch) -> Tensor:
    """One loss a sentence, in nats."""
    model = batch.model
    if not _has_ctc_head(model):
        raise Refusal(
            "--ctc-weight needs a model with a CTC head: use --task speech_to_text and an --arch of the"
            " s2t_transformer family. Under Hydra, give the model the key ctc_weight too."
        )
    log_probs, frames = model.get_ctc_output(batch.net_output, batch.sample)  # time x sentences x classes
    labels, lengths = model.get_ctc_target(batch.sample)  # padded on the right
    # A target may hold <s>, which is the blank. Move it into the padding.
    is_padding = torch.arange(labels.shape[1], device=labels.device) >= lengths.unsqueeze(1)
    is_left_out = is_padding | (labels == _BLANK)
    labels = labels.gather(1, is_left_out.int().argsort(dim=1, stable=True))
    lengths = (~is_left_out).sum(1)
    return F.ctc_loss(log_probs, labels, frames, lengths, blank=_BLANK, reduction="none", zero_infinity=True)


def _has_ctc_head(model: BaseFairseqModel) -> bool:
    if not hasattr(model, "get_ctc_output"):
        return False
    # The speech transformer and its subclasses have that method, whether or not their encoder has the head.
    if model.get_ctc_output.__func__ is S2TTransformerModel.get_ctc_output:
        return getattr(model.encoder, "ctc_proj", None) is not None
    return True
