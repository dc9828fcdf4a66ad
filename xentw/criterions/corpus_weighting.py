"""`--corpus-weights`: weigh each target by the corpus that it comes from, and log each corpus's `nll_loss`."""

import hashlib
import logging
from collections.abc import Mapping

import torch
from fairseq.tasks import FairseqTask
from omegaconf import open_dict
from torch import Tensor

from xentw._compat.torch import ExactBuffers
from xentw.corpora.naming import corpus_names, mark_corpora
from xentw.corpora.settings import Flags, run_config, train_subset
from xentw.criterions.reports.sums import log_bits
from xentw.weights.corpora import corpus_weights

logger = logging.getLogger("xentw")

# The corpora's names follow these in a logging output's key, because fairseq reduces metrics without the criterion.
_NLL, _TOKENS = "corpus_nll:", "corpus_tokens:"


class CorpusWeighting(ExactBuffers):
    """A submodule of the criterion, which moves it to the batch's device before any method below is called."""

    weight: Tensor  # of each corpus, and a last one of 1, for rows of no named corpus

    def __init__(self, cfg: Flags, task: FairseqTask) -> None:
        super().__init__()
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
        self._names = ",".join(names)
        self.register_buffer("weight", torch.cat([weight, torch.ones(1)]), persistent=False)

        by_name = dict(zip(names, weight.tolist(), strict=True))
        self.digest = hashlib.sha256(repr(sorted(by_name.items())).encode()).hexdigest()
        logger.info("corpus weights: %s", ", ".join(f"{name} {value:g}" for name, value in by_name.items()))

    def position_weight(self, sample: Mapping[str, Tensor]) -> Tensor:
        """The corpus weights times the batch's own: one a sentence (batch x 1), or one a target (batch x time)."""
        if "corpus" not in sample:
            raise RuntimeError("--corpus-weights needs batches from the datasets that the task's load_dataset made")
        corpus, own = sample["corpus"], sample.get("position_weight")
        of_corpus = self.weight.index_select(0, corpus.reshape(-1)).reshape(len(corpus), -1)
        return of_corpus if own is None else of_corpus * own.reshape(len(own), -1).float()

    def logging_outputs(self, sample: Mapping[str, Tensor], nll: Tensor, kept: Tensor) -> dict[str, Tensor]:
        """Sums to log, from each position's nll (0 where not `kept`). Both have one row for each row of `sample`."""
        corpus = sample["corpus"].reshape(-1, 1)  # of each row, or of each target
        members = corpus == torch.arange(len(self.weight) - 1, device=nll.device)
        nll = nll.float().reshape(len(corpus), -1).sum(1, keepdim=True)
        tokens = kept.reshape(len(corpus), -1).sum(1, keepdim=True)
        return {
            _NLL + self._names: torch.where(members, nll, 0.0).sum(0),
            _TOKENS + self._names: (members * tokens).sum(0),
        }


def log_corpus_reports(totals: Mapping[str, Tensor]) -> None:
    """Log what `logging_outputs` gave, summed over batches and ranks."""
    for names in (key.removeprefix(_NLL) for key in totals if key.startswith(_NLL)):
        for name, nll, tokens in zip(names.split(","), totals[_NLL + names], totals[_TOKENS + names], strict=True):
            if tokens:  # a corpus with no target has no score, which is not a score of 0
                log_bits(f"nll_loss_{name}", nll, tokens)
