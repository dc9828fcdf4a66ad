"""What the flags settle for `label_smoothed_xent_w`, once: its cross entropy, its terms, its reports and its fusing."""

import dataclasses
import weakref
from typing import TypeVar

from fairseq.dataclass import FairseqDataclass
from fairseq.tasks import FairseqTask
from torch import nn

from xentw.corpora.settings import Flags
from xentw.criterions.base import WeightedLoss
from xentw.criterions.batch import Batch
from xentw.criterions.config import LabelSmoothedXentWConfig
from xentw.criterions.corpus_weighting import CorpusWeighting
from xentw.criterions.flags import changed_flags, chosen, flag_name
from xentw.criterions.refusing import Refusal
from xentw.criterions.reports.tokens import TokenReports
from xentw.criterions.terms.alignment import AlignmentConfig, AlignmentTerm
from xentw.criterions.terms.ctc import CtcConfig, CtcTerm
from xentw.criterions.terms.distillation import DistillationConfig, DistillationTerm
from xentw.criterions.terms.rdrop import RDropConfig, RDropTerm

TERMS = (DistillationTerm, RDropTerm, CtcTerm, AlignmentTerm)

_Term = TypeVar("_Term", DistillationTerm, RDropTerm, CtcTerm, AlignmentTerm)


@dataclasses.dataclass
class LabelSmoothedXentWWithTermsConfig(
    AlignmentConfig, CtcConfig, RDropConfig, DistillationConfig, LabelSmoothedXentWConfig
):
    """All the flags of `label_smoothed_xent_w`."""


class TokenLoss(WeightedLoss):
    """The state of a criterion whose targets are tokens. A part that is off is None.

    Args:
        cfg: The flags.
        config_class: The class of the criterion's config, which offers the terms whose configs it extends.
        task: Gives the classes, and their counts.
        pad: The class that marks a position without a target.
        named_term: The term that the criterion is named for, which is built even if its flag is off.
    """

    def __init__(
        self,
        cfg: Flags,
        config_class: type[FairseqDataclass],
        task: FairseqTask,
        *,
        pad: int,
        named_term: type | None,
    ) -> None:
        def build(term: type[_Term]) -> _Term | None:
            if not issubclass(config_class, term.config):
                return None
            if getattr(cfg, term.switch) != getattr(term.config, term.switch) or term is named_term:
                return term(cfg, task)
            if flags := changed_flags(term.config, cfg):
                raise ValueError(f"{', '.join(flags)} does nothing without {flag_name(term.switch)}")
            return None

        # These come first, since they check their flags faster than the classes are counted.
        self.rdrop = build(RDropTerm)
        self.ctc = build(CtcTerm)
        self.alignment = build(AlignmentTerm)
        self.distillation = build(DistillationTerm)
        corpora = None if cfg.corpus_weights is None else CorpusWeighting(cfg, task)
        super().__init__(cfg, LabelSmoothedXentWConfig, task, pad=pad)
        self.corpora = corpora
        self.term_flags = [
            flag_name(term.switch)
            for term in TERMS
            if issubclass(config_class, term.config) and getattr(cfg, term.switch)
        ]
        self.reports = TokenReports(self.weighting.bands, median_ppl=cfg.report_median_ppl, pad=pad)
        self.has_bands = self.weighting.bands is not None
        self.has_reports = self.has_bands or cfg.report_median_ppl  # beside accuracy, which a subclass may switch
        self.gradient_samples = cfg.gradient_samples
        self.fuse = chosen(cfg.fuse_projection)
        if cfg.recompute_logits and self.fuse == "auto":
            self.fuse = "on"  # on a TPU too
        self.needs_fusing: str | None = None  # a flag with which training stops if the projection is not fused
        if cfg.gradient_samples is not None:
            self.needs_fusing = "--gradient-samples"
        elif cfg.recompute_logits:
            self.needs_fusing = "--recompute-logits"
        elif self.fuse == "on":
            self.needs_fusing = "--fuse-projection on"
        # CTC spells out a language tag too, so under fairseq's convention the tag counts, as it does there.
        counts_tags = self.ctc is not None and cfg.smoothing_convention == "fairseq"
        self.counts_as_stock = counts_tags or not issubclass(config_class, LabelSmoothedXentWConfig)
        # The models whose first batch has been checked, in training and out of it. A task may have several.
        self.checked: dict[bool, weakref.WeakSet[nn.Module]] = {True: weakref.WeakSet(), False: weakref.WeakSet()}

    def check_first_batch(self, batch: Batch) -> None:
        """Raise for a flag that this model or data cannot serve."""
        self.weighting.check_model(batch.model)
        if self.training:  # A checkpoint can be validated whatever other flags it has.
            self._check_training(batch)
        self.checked[self.training].add(batch.model)

    def _check_training(self, batch: Batch) -> None:
        module = self.cross_entropy
        if batch.output.input_kind != "logits" and (module.z_loss or module.softcap):
            name = "--z-loss" if module.z_loss else "--loss-softcap"
            raise Refusal(f"{name} needs logits, but the loss is from {batch.output.path}. Train without the flag.")
        if self.gradient_samples is not None and batch.target.device.type == "xla":
            raise Refusal("--gradient-samples is not possible with --tpu, since XLA has no sparse product. Drop one.")
        for term in (self.rdrop, self.alignment):
            if term is not None:
                term.check_first_batch(batch)
