"""R-Drop (Liang et al., 2021): `--rdrop-alpha`.

The model sees each sentence twice in one batch, under different dropout. With `p` and `q` the two distributions, a
target costs what it does in both passes, plus `rdrop_alpha * (KL(p, q) + KL(q, p)) / 2`. As in fairseq's R-Drop, the
divisor counts each token once. Both cross entropies are logged as `xent_loss`, and the divergence, without alpha, as
`rdrop_kl_loss`.
"""

import dataclasses

import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.modules import FairseqDropout
from fairseq.tasks import FairseqTask
from torch import Tensor, nn

from xentw import LossOutput, Projection
from xentw.checks import check_number
from xentw.corpora.settings import Flags
from xentw.criterions.base import WeightedLoss
from xentw.criterions.batch import Batch, Scored, Terms
from xentw.criterions.flags import flag
from xentw.criterions.model_output.running import Sample, with_rows
from xentw.criterions.refusing import Refusal
from xentw.criterions.terms.distillation import DistillationTerm
from xentw.engine.call import Comparison
from xentw.engine.sources import rows_of

HELP = "R-Drop: add this times the divergence between two passes under dropout; 0 makes one pass"

_ORIGINAL = "xentw_original"  # the key under which a doubled sample holds the task's own


@dataclasses.dataclass
class RDropConfig(FairseqDataclass):
    """The flag of R-Drop."""

    rdrop_alpha: float = flag(0.0, HELP)


class RDropTerm:
    """Scores a batch that `doubled` made."""

    config = RDropConfig
    switch = "rdrop_alpha"
    logged = ("xent_loss", "rdrop_kl_loss")

    def __init__(self, cfg: Flags, task: FairseqTask) -> None:
        check_number("--rdrop-alpha", cfg.rdrop_alpha)
        if cfg.gradient_samples is not None:
            raise ValueError(
                "--gradient-samples cannot serve R-Drop, whose divergence has a gradient at every class of both"
                " passes. Drop that flag, or set --rdrop-alpha 0."
            )
        self._with_cross_entropy = Comparison(symmetric=True, alpha=cfg.rdrop_alpha)
        self._alone = Comparison(symmetric=True, alpha=cfg.rdrop_alpha, with_cross_entropy=False)

    def check_first_batch(self, batch: Batch) -> None:
        layers = [module for module in batch.model.modules() if isinstance(module, FairseqDropout | nn.Dropout)]
        if not batch.model.training or any(layer.p > 0 for layer in layers):
            return
        # A model may have noise of another kind, such as wav2vec's masks.
        first, second = _Copies(batch).split(rows_of(batch.scores))
        if torch.allclose(first, second, atol=1e-5):
            raise Refusal("R-Drop would do nothing, since the model has no dropout: set --dropout, or --rdrop-alpha 0")

    def evaluate(
        self, batch: Batch, loss: WeightedLoss, distillation: DistillationTerm | None, *, must_fuse: bool
    ) -> tuple[LossOutput, Terms]:
        """Both passes' cross entropies and teacher's terms, and their divergence. Each copy gets half of that sum."""
        if _ORIGINAL not in batch.sample:
            raise Refusal("--rdrop-alpha needs compute_loss to be given the sample that xentw's forward made")
        copies, scores, path = _Copies(batch), batch.scores, batch.output.path
        first, second = (with_rows(scores, rows) for rows in copies.split(rows_of(scores)))
        target, _ = copies.split(batch.target)
        weight = None if batch.position_weight is None else copies.split(batch.position_weight)[0]

        teacher = None
        if distillation is not None:
            if isinstance(first, Projection) and isinstance(second, Projection) and not must_fuse:
                first, second = first.logits(), second.logits()
                path = "logits (not fused: the teacher and R-Drop share them)"
            teacher = distillation.scores(batch, batch.sample[_ORIGINAL], first)

        if distillation is None or teacher is None:
            pair = loss(first, target, weight, path, second, self._with_cross_entropy)
            total, nll, second_nll, reported = pair.loss, pair.nll, pair.second_nll, pair
            terms = {"xent_loss": pair.cross_entropy, "rdrop_kl_loss": pair.divergence}
        else:
            reported = loss(first, target, weight, path, teacher, distillation.comparison)
            other = loss(second, target, weight, path, teacher, distillation.comparison)
            pair = loss(first, target, weight, path, second, self._alone)
            total, nll, second_nll = reported.loss + other.loss + pair.loss, reported.nll, other.nll
            terms = {
                "xent_loss": reported.cross_entropy + other.cross_entropy,
                "distillation_loss": reported.divergence + other.divergence,
                "rdrop_kl_loss": pair.divergence,
            }

        outcome = LossOutput(
            loss=total if batch.reduce else copies.join(total, total) / 2,
            nll=copies.join(nll, second_nll),
            weight=copies.join(reported.weight, reported.weight),
            prediction=None if reported.prediction is None else copies.join(reported.prediction, reported.prediction),
        )
        return outcome, terms


class _Copies:
    """Where each sentence's first copy, and its second, lie among a batch's positions."""

    def __init__(self, batch: Batch) -> None:
        self._is_second = None
        if batch.output.masked is not None:
            sentence_of_row, _ = batch.output.masked.nonzero(as_tuple=True)
            self._is_second = sentence_of_row % 2 == 1

    def split(self, values: Tensor) -> tuple[Tensor, ...]:
        if self._is_second is None:
            return values.unflatten(0, (-1, 2)).unbind(1)
        return values[~self._is_second], values[self._is_second]

    def join(self, first: Tensor, second: Tensor) -> Tensor:
        if self._is_second is None:
            return torch.stack([first, second], dim=1).flatten(0, 1)
        joined = first.new_empty(self._is_second.shape)
        return joined.masked_scatter(~self._is_second, first).masked_scatter(self._is_second, second)


def doubled(sample: Sample) -> Sample:
    """`sample` with each sentence twice. A copy follows its original, since an LSTM needs them sorted by length."""
    sentences, length = sample["target"].shape[:2]
    twice = {**sample, "net_input": _twice(sample["net_input"]), _ORIGINAL: sample}
    twice |= {key: 2 * sample[key] for key in ("ntokens", "nsentences") if key in sample}
    for key, value in sample.items():
        if isinstance(value, Tensor) and value.shape[:1] == (sentences,):
            twice[key] = _twice(value)
    if sample.get("alignments") is not None:  # A link counts its target position through the whole batch.
        sources, positions = sample["alignments"].unbind(dim=1)
        in_first = positions + positions // length * length
        twice["alignments"] = torch.stack([sources.repeat(2), torch.cat([in_first, in_first + length])], dim=1)
    if sample.get("align_weights") is not None:
        twice["align_weights"] = sample["align_weights"].repeat(2)
    return twice


def folded(scored: Scored) -> Scored:
    """One row a sentence again, from a doubled batch: both copies' loss, their mean nll, and the first's prediction."""
    outcome, terms = scored.outcome, dict(scored.terms)
    target = scored.target[0::2]
    if "nll_loss" in terms:
        terms["nll_loss"] = terms["nll_loss"] / 2
    outcome = LossOutput(
        loss=outcome.loss.reshape(len(target), 2, -1).sum(1).view(-1, 1) if outcome.loss.dim() else outcome.loss,
        nll=outcome.nll.unflatten(0, (-1, 2)).mean(1),
        weight=outcome.weight[0::2],
        prediction=None if outcome.prediction is None else outcome.prediction[0::2],
    )
    return dataclasses.replace(scored, target=target, outcome=outcome, terms=terms)


def repeated(scored: Scored) -> Scored:
    """Count one pass twice. In validation there is no dropout, so a second would repeat the first."""
    terms = {name: values if name == "nll_loss" else 2 * values for name, values in scored.terms.items()}
    return dataclasses.replace(scored, outcome=scored.outcome._replace(loss=2 * scored.outcome.loss), terms=terms)


def _twice(value: object) -> object:
    """Double the sentences of a part of a batch."""
    if isinstance(value, dict):
        return {key: _twice(item) for key, item in value.items()}
    if isinstance(value, list):  # one item a sentence, as wav2vec's `prev_output_tokens`
        return [sentence for sentence in value for _ in range(2)]
    if isinstance(value, Tensor) and value.dim():
        return value.unsqueeze(1).expand(-1, 2, *value.shape[1:]).flatten(0, 1)
    return value
