"""A whole model's scores of a batch's labels, without its logits in memory."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xentw import TokenScores, TopK, token_scores, top_k
from xentw.checks import check_count
from xentw.engine.sources import some_classes
from xentw.transformers.batches import Batch, labels_of, tracked_inputs
from xentw.transformers.head import run_deferred
from xentw.transformers.labels import IGNORED, NOWHERE, LossCall
from xentw.transformers.logits import class_scores
from xentw.transformers.models import ModelOutput, loss_of, zero_that_depends_on
from xentw.transformers.teachers.live import lesson_of


@dataclass(frozen=True, kw_only=True)
class _Scored:
    scores: TokenScores
    target: Tensor
    origin: Tensor


def model_scores(model: nn.Module, batch: Batch, *, entropy: bool = False) -> TokenScores:
    """`xentw.token_scores` for a whole model, with the model's own shift, scale and cap.

    Args:
        model: a transformers model, which may be wrapped by peft, DDP, FSDP or `torch.compile`.
        batch: the model's arguments, with integer `labels`.
        entropy: whether to compute the entropy of each label's distribution too.

    Returns:
        `log_probs` and `entropy`, differentiable and in the labels' shape: `log_probs[i]` belongs to `labels[i]`. Both
        are 0 where the label is -100, and where the model does not score it, as a causal model does not a row's first.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=4))
    >>> batch = {"input_ids": torch.tensor([[5, 6, 7, 8]]), "labels": torch.tensor([[5, 6, -100, 8]])}
    >>> model_scores(model, batch).log_probs < 0
    tensor([[False,  True, False,  True]])
    """
    labels = labels_of(batch)

    def run() -> tuple[ModelOutput, list[_Scored]]:
        found = []

        def score(call: LossCall) -> Tensor:
            target = call.target()
            scores = class_scores(call.scores, may_cap=True)
            with scores.autocast():
                result = token_scores(scores.source, target, entropy=entropy, softcap=scores.cap)
            found.append(_Scored(scores=result, target=target, origin=call.labels.origin.flatten()))
            return call.blank_result() + zero_that_depends_on(result.log_probs)

        return model(**tracked_inputs(batch, score)), found

    output, found = run_deferred(model, run)
    if len(found) != 1:
        raise ValueError(f"model_scores needs a model that passes its labels to one cross entropy, not {len(found)}")
    (scored,) = found
    link = zero_that_depends_on(loss_of(output)).to(labels.device)

    def laid_out(values: Tensor) -> Tensor:
        return _by_label(values, scored.target, scored.origin, labels, blank=0) + link

    entropies = None if scored.scores.entropy is None else laid_out(scored.scores.entropy)
    return TokenScores(log_probs=laid_out(scored.scores.log_probs), entropy=entropies)


def model_top_k(
    model: nn.Module, batch: Batch, k: int, *, temperature: float = 1.0, vocabulary_size: int | None = None
) -> TopK:
    """`xentw.top_k` for a whole model, to save it as a teacher. It runs without dropout or gradients.

    Args:
        model: a transformers model.
        batch: the model's arguments, with integer `labels`.
        k: how many of the likeliest classes to keep.
        temperature: the `distillation_temperature` that the student will be trained at.
        vocabulary_size: where the head is padded beyond the tokenizer, the number of classes that are tokens.

    Returns:
        `classes` and `log_probs`, in the labels' shape with one more axis of `k`. The log-probabilities are `-inf`
        where the label is -100, and where the model does not score it.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=4))
    >>> tokens = torch.tensor([[5, 6, 7]])
    >>> model_top_k(model, {"input_ids": tokens, "labels": tokens}, 8).classes.shape
    torch.Size([1, 3, 8])
    """
    labels = labels_of(batch)
    lesson = lesson_of(model, batch)
    scores = lesson.scores
    with torch.no_grad():
        if vocabulary_size is not None:
            check_count("vocabulary_size", vocabulary_size)
            scores = some_classes(scores, slice(0, vocabulary_size))
        top = top_k(scores, k, temperature=temperature)
    return TopK(
        _by_label(top.classes, lesson.target, lesson.origin, labels, blank=0),
        _by_label(top.log_probs, lesson.target, lesson.origin, labels, blank=-torch.inf),
    )


def _by_label(values: Tensor, target: Tensor, origin: Tensor, labels: Tensor, *, blank: float) -> Tensor:
    """Move each position's values to the place of its label. A label that has none gets `blank`."""
    spare = labels.numel()  # a place for the positions that have no label
    places = origin.masked_fill((origin == NOWHERE) | (target == IGNORED), spare)
    other_axes = values.shape[1:]
    placed = values.new_full((spare + 1, *other_axes), blank).index_put((places,), values)
    return placed[:spare].view(*labels.shape, *other_axes).to(labels.device)
