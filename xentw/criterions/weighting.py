"""Where a criterion's weights come from: the classes', the smoothing prior and the frequency bands."""

import hashlib
import logging
from dataclasses import dataclass
from typing import Optional

import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.tasks import FairseqTask
from torch import Tensor

from xentw import weights
from xentw._compat.torch import ExactBuffers
from xentw.checkpoints.format import uses_counts
from xentw.checks import check_choice
from xentw.corpora.settings import Flags
from xentw.criterions.class_counts import CLASS_COUNTS, label_classes, token_classes
from xentw.criterions.flags import flag
from xentw.weights.classes import check_scheme
from xentw.weights.summary import summarise

logger = logging.getLogger("xentw")


@dataclass
class ClassWeightsConfig(FairseqDataclass):
    """The flags about weights that every criterion has."""

    smoothing_prior: Optional[str] = flag(
        None, "smooth towards the 'unigram' counts, or the values in a class weights file, and not evenly"
    )
    class_weights: Optional[str] = flag(None, "file with a token or label and its weight on each line; others weigh 1")
    class_weight_scheme: Optional[str] = flag(None, "derive class weights from counts", weights.SCHEMES)
    class_weight_param: Optional[float] = flag(
        None, "beta of effective_number (default 0.999), or T of exponential and chi_square (default 1.75)"
    )


@dataclass
class WeightingConfig(ClassWeightsConfig):
    """Those of a criterion whose targets are tokens."""

    class_counts: Optional[str] = flag(
        None,
        "where schemes, the unigram prior and the bands get counts (default: data)",
        CLASS_COUNTS,
    )
    corpus_weights: Optional[str] = flag(None, "NAME=W,... for language pairs, train, train1, ... or speech manifests")


class Weighting(ExactBuffers):
    """A submodule of the criterion, which moves it to the batch's device."""

    class_weight: Tensor | None
    smoothing_prior: Tensor | None
    bands: Tensor | None

    def __init__(self, cfg: Flags, task: FairseqTask, *, labels: bool = False) -> None:
        """`cfg` is the criterion's whole config. With `labels`, the classes are a classifier's labels, not tokens."""
        super().__init__()
        check_scheme(cfg.class_weight_scheme, cfg.class_weight_param)  # before counting, which takes a while
        self._tokens: list[str] | None = None
        for name in ("class_weight", "smoothing_prior", "bands"):
            self.register_buffer(name, None, persistent=False)
        self._weigh_classes(cfg, task, labels)
        self.digest = self._digest()

    def check_model(self, model: torch.nn.Module) -> None:
        """A task may name one dictionary as its own, and train decoders with others."""
        own = getattr(getattr(model, "decoder", None), "dictionary", None)
        if own is not None and self._tokens is not None and own.symbols[: len(own)] != self._tokens:
            raise RuntimeError(
                "class weights, priors and frequency bands follow the task's target dictionary, but this decoder "
                "has another. Preprocess every language with one joined dictionary."
            )

    def _digest(self) -> str:
        """Checkpoints hold this, so it must stay the same for the same weights."""
        digest = hashlib.sha256()
        for name, vector in (("class_weight", self.class_weight), ("smoothing_prior", self.smoothing_prior)):
            digest.update(name.encode())
            if vector is not None:
                digest.update(vector.numpy().tobytes())
        return digest.hexdigest()

    def _weigh_classes(self, cfg: Flags, task: FairseqTask, labels: bool) -> None:
        file, scheme, prior = cfg.class_weights, cfg.class_weight_scheme, cfg.smoothing_prior
        banded = getattr(cfg, "report_frequency_bands", False)
        counted = uses_counts(
            {"class_weight_scheme": scheme, "smoothing_prior": prior, "report_frequency_bands": banded}
        )
        if not labels:
            _check_class_counts(cfg.class_counts, counted)
        if prior is not None and not cfg.label_smoothing:
            raise ValueError("--smoothing-prior does nothing without smoothing: add --label-smoothing 0.1, or drop it")
        if file is None and prior is None and not counted:
            return  # and some tasks have no dictionary of their targets

        find_classes = label_classes if labels else token_classes
        classes = find_classes(cfg, task, counted)
        vocabulary = classes.vocabulary
        self._tokens = list(vocabulary.tokens)
        class_weight = weights.class_weights(vocabulary, file=file, scheme=scheme, param=cfg.class_weight_param)
        if class_weight is not None:
            # Rounding also hides last-bit differences between two machines' maths libraries from the digest.
            self.class_weight = class_weight.float()
            sources = filter(None, [file, scheme and f"the scheme {scheme} on {classes.origin}"])
            logger.info("class weights from %s", ", and for the rest from ".join(map(str, sources)))
            for line in summarise(vocabulary, class_weight.tolist()):
                logger.info("class weights: %s", line)
        if prior is not None:
            self.smoothing_prior = weights.smoothing_prior(vocabulary, prior).float()
            logger.info("smoothing prior from %s", classes.origin if prior == "unigram" else prior)
        if banded:
            self.bands = weights.frequency_bands(vocabulary)
            logger.info("frequency bands from %s", classes.origin)


def _check_class_counts(source: str | None, counted: bool) -> None:
    if source is not None:
        check_choice("--class-counts", source, CLASS_COUNTS)
    if source == "dictionary" and not counted:  # config files spell out "data" whether they need counts or not
        raise ValueError(
            "--class-counts dictionary does nothing without --class-weight-scheme, --smoothing-prior unigram or"
            " --report-frequency-bands: add one of those, or drop it"
        )
