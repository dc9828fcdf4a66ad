"""Where a criterion's weights come from: the classes', the smoothing prior, the frequency bands and a batch's own."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Optional

import torch
from fairseq.data import Dictionary
from fairseq.dataclass import FairseqDataclass
from fairseq.tasks import FairseqTask
from omegaconf import open_dict
from torch import Tensor

from xentw import weights
from xentw._compat.torch import ExactBuffers
from xentw.checkpoints.format import uses_counts
from xentw.checks import check_choice
from xentw.corpora.naming import corpus_names, mark_corpora
from xentw.corpora.settings import Flags, run_config, train_subset
from xentw.criterions.class_counts import CLASS_COUNTS, label_classes, token_classes
from xentw.criterions.flags import flag
from xentw.criterions.reports.sums import log_bits
from xentw.weights.classes import check_scheme
from xentw.weights.corpora import corpus_weights
from xentw.weights.summary import summarise

logger = logging.getLogger("xentw")

# The corpora's names follow these in a logging output's key, because fairseq reduces metrics without the criterion.
_NLL, _TOKENS = "corpus_nll:", "corpus_tokens:"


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
    """A submodule of the criterion, which moves it to the batch's device before any method below is called."""

    class_weight: Tensor | None
    smoothing_prior: Tensor | None
    bands: Tensor | None
    corpus_weight: Tensor | None  # and a last one of 1, for rows of no named corpus

    def __init__(self, cfg: Flags, task: FairseqTask, *, labels: bool = False) -> None:
        """`cfg` is the criterion's whole config. With `labels`, the classes are a classifier's labels, not tokens."""
        super().__init__()
        check_scheme(cfg.class_weight_scheme, cfg.class_weight_param)  # before counting, which takes a while
        self.checkpoint_facts: dict[str, str] = {}
        self._tokens: list[str] | None = None
        self._own_dictionaries: list[Dictionary] = []
        for name in ("class_weight", "smoothing_prior", "bands", "corpus_weight"):
            self.register_buffer(name, None, persistent=False)
        if getattr(cfg, "corpus_weights", None) is not None:
            self._weigh_corpora(cfg, task)
        self._weigh_classes(cfg, task, labels)
        self.digest = self._digest()

    def check_model(self, model: torch.nn.Module) -> None:
        """A task may name one dictionary as its own, and train decoders with others."""
        own = getattr(getattr(model, "decoder", None), "dictionary", None)
        if own is None or self._tokens is None or any(own is known for known in self._own_dictionaries):
            return
        if own.symbols[: len(own)] != self._tokens:
            raise RuntimeError(
                "class weights, priors and frequency bands follow the task's target dictionary, but this decoder "
                "has another. Preprocess every language with one joined dictionary."
            )
        self._own_dictionaries.append(own)

    def position_weight(self, sample: Mapping[str, Tensor]) -> Tensor | None:
        """The batch's own weights: one a sentence (batch, or batch x 1), or one a target (batch x time)."""
        own = sample.get("position_weight")
        if self.corpus_weight is None:
            return own
        if "corpus" not in sample:
            raise RuntimeError("--corpus-weights needs batches from the datasets that the task's load_dataset made")
        corpus = sample["corpus"]
        of_corpus = self.corpus_weight.index_select(0, corpus.reshape(-1)).reshape(len(corpus), -1)
        return of_corpus if own is None else of_corpus * own.reshape(len(own), -1).float()

    def logging_outputs(self, sample: Mapping[str, Tensor], nll: Tensor, kept: Tensor) -> dict[str, Tensor]:
        """Sums to log, from each position's nll (0 where not `kept`). Both have one row for each row of `sample`."""
        if self.corpus_weight is None:
            return {}
        corpus = sample["corpus"].reshape(-1, 1)  # of each row, or of each target
        members = corpus == torch.arange(len(self.corpus_weight) - 1, device=nll.device)
        nll = nll.float().reshape(len(corpus), -1).sum(1, keepdim=True)
        tokens = kept.reshape(len(corpus), -1).sum(1, keepdim=True)
        return {
            _NLL + self._corpora: torch.where(members, nll, 0.0).sum(0),
            _TOKENS + self._corpora: (members * tokens).sum(0),
        }

    @staticmethod
    def log_metrics(totals: Mapping[str, Tensor]) -> None:
        """Log what `logging_outputs` gave, summed over batches and ranks."""
        for names in (key.removeprefix(_NLL) for key in totals if key.startswith(_NLL)):
            for name, nll, tokens in zip(names.split(","), totals[_NLL + names], totals[_TOKENS + names], strict=True):
                if tokens:  # a corpus with no target has no score, which is not a score of 0
                    log_bits(f"nll_loss_{name}", nll, tokens)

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

    def _weigh_corpora(self, cfg: Flags, task: FairseqTask) -> None:
        root = run_config(cfg)
        # Checkpoints keep the names, since `fairseq-validate` may have no training data, or only one language pair.
        if root is not None and "xentw_corpora" in root:
            names = list(root.xentw_corpora)
        else:
            names = corpus_names(task, train_subset(cfg, task))
        weight = corpus_weights(cfg.corpus_weights, names)
        if root is not None:
            with open_dict(root):
                root.xentw_corpora = names
        mark_corpora(task, names)
        self._corpora = ",".join(names)
        self.corpus_weight = torch.cat([weight, torch.ones(1)])

        by_name = dict(zip(names, weight.tolist(), strict=True))
        self.checkpoint_facts["corpus weights"] = hashlib.sha256(repr(sorted(by_name.items())).encode()).hexdigest()
        logger.info("corpus weights: %s", ", ".join(f"{name} {value:g}" for name, value in by_name.items()))


def _check_class_counts(source: str | None, counted: bool) -> None:
    if source is not None:
        check_choice("--class-counts", source, CLASS_COUNTS)
    if source == "dictionary" and not counted:  # config files spell out "data" whether they need counts or not
        raise ValueError(
            "--class-counts dictionary does nothing without --class-weight-scheme, --smoothing-prior unigram or"
            " --report-frequency-bands: add one of those, or drop it"
        )
