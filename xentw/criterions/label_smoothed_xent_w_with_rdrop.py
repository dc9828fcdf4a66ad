"""R-Drop (Liang et al., 2021): `--criterion label_smoothed_xent_w_with_rdrop`.

The model sees each sentence twice in one batch, under different dropout. With `p` and `q` the two distributions, a
target costs both cross entropies, plus `rdrop_alpha * (KL(p, q) + KL(q, p)) / 2`. As in fairseq's R-Drop, the divisor
counts each token once.
"""

from dataclasses import dataclass

import torch
from fairseq.criterions import register_criterion
from fairseq.models import BaseFairseqModel
from fairseq.modules import FairseqDropout
from fairseq.tasks import FairseqTask
from torch import Tensor, nn

from xentw import LossOutput
from xentw.checks import check_number
from xentw.criterions import Batch, LabelSmoothedXentWConfig, LabelSmoothedXentWCriterion, Terms, flag
from xentw.criterions.model_output.rows import with_rows
from xentw.criterions.model_output.running import ModelOutput, Sample
from xentw.criterions.refusing import Refusal
from xentw.engine.sources import RDrop, Source, rows_of


@dataclass
class LabelSmoothedXentWWithRDropConfig(LabelSmoothedXentWConfig):
    rdrop_alpha: float = flag(1.0, "add this times the divergence between two passes under dropout; 0 makes one pass")


@register_criterion("label_smoothed_xent_w_with_rdrop", dataclass=LabelSmoothedXentWWithRDropConfig)
class LabelSmoothedXentWWithRDropCriterion(LabelSmoothedXentWCriterion):
    """Logs the sum of both cross entropies as `xent_loss`, and the divergence, without alpha, as `rdrop_kl_loss`."""

    resumes_from = ("RdropLabelSmoothedCrossEntropyCriterion", "LabelSmoothedCrossEntropyCriterion")
    terms = ("xent_loss", "rdrop_kl_loss")

    def __init__(self, cfg: LabelSmoothedXentWWithRDropConfig, task: FairseqTask) -> None:
        check_number("--rdrop-alpha", cfg.rdrop_alpha)
        if cfg.rdrop_alpha and cfg.gradient_samples is not None:
            raise ValueError(
                "--gradient-samples cannot serve R-Drop, whose divergence has a gradient at every class of both"
                " passes. Drop the flag, or use --criterion label_smoothed_xent_w."
            )
        super().__init__(cfg, task)
        self.alpha = cfg.rdrop_alpha

    def flags_that_need_forward(self) -> list[str]:
        flags = super().flags_that_need_forward()
        return ["--rdrop-alpha", *flags] if self.alpha else flags

    def run(self, model: BaseFairseqModel, sample: Sample) -> ModelOutput:
        if self.alpha and model.training:
            sample = {**sample, "net_input": _twice(sample["net_input"]), "target": _twice(sample["target"])}
        return super().run(model, sample)

    def check_first_batch(self, batch: Batch) -> None:
        super().check_first_batch(batch)
        if not self.alpha or not batch.model.training or _has_dropout(batch.model):
            return
        # A model may have noise of another kind, such as wav2vec's masks.
        first, second = self._passes(batch)
        if torch.allclose(rows_of(first), rows_of(second), atol=1e-5):
            raise Refusal("R-Drop would do nothing, since the model has no dropout: set --dropout, or --rdrop-alpha 0")

    def evaluate(self, batch: Batch) -> tuple[LossOutput, Terms]:
        if not self.alpha:
            return super().evaluate(batch)
        if not batch.model.training:  # without dropout, a second pass would repeat the first
            outcome, _ = super().evaluate(batch)
            loss = 2 * outcome.loss
            return outcome._replace(loss=loss), {"xent_loss": loss}

        first, second = self._passes(batch)
        pair = self.outcome_of(batch, scores=first, pairing=RDrop(second=second, alpha=self.alpha))
        assert pair.cross_entropy is not None
        assert pair.divergence is not None
        assert pair.second_nll is not None
        mean_nll = (pair.nll + pair.second_nll) / 2
        outcome = LossOutput(loss=pair.loss, nll=mean_nll, weight=pair.weight, prediction=pair.prediction)
        return outcome, {"xent_loss": pair.cross_entropy, "rdrop_kl_loss": pair.divergence}

    def _passes(self, batch: Batch) -> tuple[Source, Source]:
        """The scores of each sentence's first copy, and of its second."""
        scores = batch.output.scores
        rows = rows_of(scores)
        if batch.output.masked_only:
            is_masked = _each_row_twice(batch.sample["target"] != self.padding_idx)
            sentence_of_row, _ = is_masked.nonzero(as_tuple=True)
            is_second = sentence_of_row % 2 == 1
            first, second = rows[~is_second], rows[is_second]
        else:
            first, second = rows.unflatten(0, (-1, 2)).unbind(1)
        return with_rows(scores, first), with_rows(scores, second)


def _has_dropout(model: nn.Module) -> bool:
    return any(module.p > 0 for module in model.modules() if isinstance(module, FairseqDropout | nn.Dropout))


def _twice(value: object) -> object:
    """Double the sentences of a part of a batch."""
    if isinstance(value, dict):
        return {key: _twice(item) for key, item in value.items()}
    if isinstance(value, list):  # one item a sentence, as wav2vec's `prev_output_tokens`
        return [sentence for sentence in value for _ in range(2)]
    if isinstance(value, Tensor) and value.dim():
        return _each_row_twice(value)
    return value


def _each_row_twice(sentences: Tensor) -> Tensor:
    """Each copy follows its original, because an LSTM needs the batch to stay sorted by length."""
    return sentences.unsqueeze(1).expand(-1, 2, *sentences.shape[1:]).flatten(0, 1)
