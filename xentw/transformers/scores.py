"""A whole model's scores of a batch's labels, without its logits in memory."""

import torch
from torch import Tensor, nn

from xentw import Projection, TokenScores, TopK, token_scores, top_k
from xentw.checks import check_count
from xentw.transformers.batches import Batch, labels_of, tracked_inputs
from xentw.transformers.head import run_fused
from xentw.transformers.labels import IGNORED, NOWHERE, LossCall
from xentw.transformers.logits import class_scores
from xentw.transformers.models import ModelOutput, loss_of, zero_that_depends_on
from xentw.transformers.teachers.live import Lesson, lesson_of


def model_scores(
    model: nn.Module, batch: Batch, *, entropy: bool = False, temperature: float = 1.0, recompute: bool = False
) -> TokenScores:
    """`xentw.token_scores` for a whole model, with the model's own shift, scale and cap.

    Args:
        model: a transformers model, which may be wrapped by peft, DDP, FSDP or `torch.compile`.
        batch: the model's arguments, with integer `labels`.
        entropy: whether to compute the entropy of each label's distribution too.
        temperature: divides the logits, after the model's own scale and cap.
        recompute: keep no logits for the backward pass, and compute them again there.

    Returns:
        `log_probs`, `entropy` and `logsumexp`, differentiable and in the labels' shape: `log_probs[i]` belongs to
        `labels[i]`. All are 0 where the label is -100, and where the model does not score it, as a causal model does
        not a row's first.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=4))
    >>> batch = {"input_ids": torch.tensor([[5, 6, 7, 8]]), "labels": torch.tensor([[5, 6, -100, 8]])}
    >>> model_scores(model, batch).log_probs < 0
    tensor([[False,  True, False,  True]])
    """
    labels = labels_of(batch)

    def run() -> tuple[ModelOutput, dict[str, Tensor]]:
        found: dict[str, Tensor] = {}

        def score(call: LossCall) -> Tensor:
            if found:
                raise ValueError("model_scores needs a model that passes its labels to one cross entropy, not several")
            target, scores = call.target(), class_scores(call.scores)
            with scores.autocast():
                result = token_scores(
                    scores.source,
                    target,
                    entropy=entropy,
                    temperature=temperature,
                    softcap=scores.cap,
                    recompute=recompute,
                )
            for name in ("log_probs", "entropy", "logsumexp"):
                if getattr(result, name) is not None:
                    found[name] = _by_label(getattr(result, name), target, call.origin(), labels, blank=0)
            return call.blank_result() + zero_that_depends_on(result.log_probs)

        return model(**tracked_inputs(batch, score)), found

    output, found = run_fused(model, run)
    if not found:
        raise ValueError("model_scores needs a model that passes its labels to torch's cross entropy")
    link = zero_that_depends_on(loss_of(output)).to(labels.device)
    found = {name: values + link for name, values in found.items()}
    return TokenScores(log_probs=found["log_probs"], entropy=found.get("entropy"), logsumexp=found["logsumexp"])


def model_top_k(
    model: nn.Module, batch: Batch, k: int, *, temperature: float = 1.0, vocabulary_size: int | None = None
) -> TopK:
    """`xentw.top_k` for a whole model and one batch, without dropout or gradients. `teach` does a whole data set.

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
    if vocabulary_size is not None:
        check_count("vocabulary_size", vocabulary_size)
    lesson = lesson_of(model, batch)
    return top_k_of_lesson(lesson, labels_of(batch), k=k, temperature=temperature, vocabulary_size=vocabulary_size)


@torch.no_grad()
def top_k_of_lesson(lesson: Lesson, labels: Tensor, *, k: int, temperature: float, vocabulary_size: int | None) -> TopK:
    """The likeliest of the first `vocabulary_size` classes, for each label."""
    scores, tokens = lesson.scores, slice(vocabulary_size)
    if isinstance(scores, Projection):
        scores = Projection(scores.hidden, scores.weight[tokens], None if scores.bias is None else scores.bias[tokens])
    else:
        scores = scores[:, tokens]
    top = top_k(scores, k, temperature=temperature, softcap=lesson.cap)
    assert top.log_rest is not None
    return TopK(
        _by_label(top.classes, lesson.target, lesson.origin, labels, blank=0),
        _by_label(top.log_probs, lesson.target, lesson.origin, labels, blank=-torch.inf),
        _by_label(top.log_rest, lesson.target, lesson.origin, labels, blank=0),
        temperature,
    )


def _by_label(values: Tensor, target: Tensor, origin: Tensor, labels: Tensor, *, blank: float) -> Tensor:
    """Move each position's values to the place of its label. A label that has none gets `blank`."""
    spare = labels.numel()  # a place for the positions that have no label
    places = origin.masked_fill((origin == NOWHERE) | (target == IGNORED), spare)
    other_axes = values.shape[1:]
    placed = values.new_full((spare + 1, *other_axes), blank).index_put((places,), values)
    return placed[:spare].view((*labels.shape, *other_axes)).to(labels.device)
