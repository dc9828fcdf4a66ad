"""Where a criterion's weights come from: the classes', the smoothing prior, the frequency bands and a batch's own."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

import numpy as np
from fairseq.data import data_utils
from fairseq.dataclass import FairseqDataclass
from torch import Tensor

from xentw import weights
from xentw.criterions.flags import flag
from xentw.losses.modules import ExactBuffers
from xentw.weights.counts import count_tokens, label_vocabulary


@dataclass
class WeightingConfig(FairseqDataclass):
    """The part of every criterion's config that `Weighting` reads."""

    smoothing_prior: Optional[str] = flag(None, "smooth towards 'unigram' frequencies or a file's, not evenly")
    class_weights: Optional[str] = flag(None, "file with a token and its weight on each line")
    class_weight_scheme: Optional[str] = flag(None, "derive class weights from counts", weights.SCHEMES)
    class_weight_param: Optional[float] = flag(None, "beta of effective_number, or T of exponential and chi_square")


class Weighting(ExactBuffers):
    """A submodule of the criterion, which moves it to the batch's device before any method below is called."""

    class_weight: Tensor | None
    smoothing_prior: Tensor | None
    bands: Tensor | None

    def __init__(self, cfg: Any, task: Any, *, labels: bool = False) -> None:
        """`cfg` is the criterion's whole config. With `labels`, the classes are a classifier's labels, not tokens."""
        super().__init__()
        self.task = task
        # Built only if a flag needs it, since some tasks have no dictionary of their targets.
        vocabulary = functools.cache(
            lambda: _labels(cfg, task) if labels else weights.Vocabulary.from_dictionary(task.target_dictionary)
        )
        file, scheme, param = cfg.class_weights, cfg.class_weight_scheme, cfg.class_weight_param
        class_weight = prior = None
        if (file, scheme, param) != (None, None, None):
            class_weight = weights.class_weights(vocabulary(), file=file, scheme=scheme, param=param)
        if cfg.smoothing_prior is not None:
            prior = weights.smoothing_prior(vocabulary(), cfg.smoothing_prior)
        bands = weights.frequency_bands(vocabulary()) if not labels and cfg.report_frequency_bands else None
        self.register_buffer("bands", bands, persistent=False)

        digest = hashlib.sha256()
        for name, vector in (("class_weight", class_weight), ("smoothing_prior", prior)):
            # Rounding to float32 first also hides last-bit differences between two machines' maths libraries.
            vector = None if vector is None else vector.float()
            self.register_buffer(name, vector, persistent=False)
            digest.update(name.encode() + (b"" if vector is None else vector.numpy().tobytes()))
        self.digest = digest.hexdigest()

    def check_model(self, model: Any) -> None:
        """A multilingual task names one language's dictionary as its own, and trains decoders with others."""
        own = getattr(getattr(model, "decoder", None), "dictionary", None)
        if own is not None and any(True for _ in self.buffers()):
            expected = self.task.target_dictionary
            if own is not expected and own.symbols != expected.symbols:
                raise RuntimeError(
                    "class weights, priors and frequency bands follow the task's target dictionary, but this decoder "
                    "has another. Preprocess every language with one joined dictionary."
                )

    def position_weight(self, sample: Mapping[str, Any]) -> Tensor | None:
        """The batch's own weights: one a sentence (batch, or batch x 1), or one a target (batch x time)."""
        return sample.get("position_weight")

    def logging_outputs(self, sample: Mapping[str, Any], nll: Tensor, kept: Tensor) -> dict[str, Tensor]:
        """Sums to log, from each position's nll (0 where not `kept`). Both have one row for each row of `sample`."""
        return {}

    @staticmethod
    def log_metrics(totals: Mapping[str, Tensor]) -> None:
        """Log what `logging_outputs` gave, summed over batches and ranks."""


def _labels(cfg: Any, task: Any) -> weights.Vocabulary:
    if not hasattr(task, "label_dictionary"):
        raise ValueError(f"class weights need label names, which {type(task).__name__} does not have")
    dictionary = task.label_dictionary
    counts = np.zeros(len(dictionary), dtype=np.int64)
    # Counted from the data, because a label dictionary is often written by hand, to fix the order of the classes.
    if cfg.class_weight_scheme is not None or cfg.smoothing_prior == "unigram":
        prefix = Path(task.cfg.data) / "label" / cfg.train_subset
        dataset = data_utils.load_indexed_dataset(str(prefix), dictionary, combine=True)
        if dataset is None:
            raise FileNotFoundError(f"{prefix}.bin: no such file, so the training labels cannot be counted")
        counts = count_tokens(dataset, len(dictionary))
    return label_vocabulary(dictionary, counts, task.cfg.num_classes)
