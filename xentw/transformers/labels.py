"""Labels that know where each of them came from, and that answer the model's call of its cross entropy.

`Any` stands here for the arguments of whichever torch function the model calls.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from xentw._compat.torch import as_subclass
from xentw.engine.options import InputKind
from xentw.transformers.logits import LOSSES, LogitsStandIn, map_arguments

IGNORED = -100  # transformers' label for a position with no loss
NOWHERE = -1  # the origin of a label that the model made up, such as the padding after a shift

_SELECTIONS = frozenset("gather index_select masked_select take take_along_dim".split())
_MOVES = _SELECTIONS | frozenset(
    "__getitem__ contiguous expand flatten flip narrow permute repeat reshape roll squeeze t transpose unsqueeze "
    "view".split()
)
_KEEPS = frozenset("clamp clamp_ clone cpu cuda detach int long masked_fill masked_fill_ to type type_as where".split())
_BLANKS = frozenset("empty_like full_like new_empty new_full new_ones new_zeros ones_like zeros_like".split())
_JOINS = frozenset("cat concat concatenate hstack stack".split())
_WRITES = frozenset("__setitem__ copy_".split())


@dataclass(frozen=True, kw_only=True)
class LossCall:
    """A model's call of `F.cross_entropy` or `F.nll_loss`."""

    scores: Tensor | LogitsStandIn
    labels: "TrackedLabels"
    input_kind: InputKind
    reduction: str
    ignore_index: int
    has_weights_or_smoothing: bool

    def target(self, ignore_index: int = IGNORED) -> Tensor:
        """One class a position, with `ignore_index` at those that the model skips."""
        target = self.labels.plain.flatten().long()
        return target.masked_fill(target == self.ignore_index, ignore_index)

    def origin(self) -> Tensor:
        """For each position, the index of its label in the batch's flattened labels."""
        return self.labels.origin.flatten()

    def blank_result(self) -> Tensor:
        """Zeros in the shape of what the model expects back."""
        shape = self.labels.origin.shape if self.reduction == "none" else ()
        return torch.zeros(shape, device=self.labels.plain.device)


Answer = Callable[[LossCall], Tensor]


class TrackedLabels(Tensor):
    """Acts as `plain`. What only rearranges labels is done to `origin` too; any other result is an ordinary tensor."""

    plain: Tensor
    origin: Tensor  # each label's index in the batch's flattened labels
    answer: Answer
    first_before_selection: Tensor | None

    def holds_first(self) -> Tensor:
        """Whether the model scores a row's first label, as a causal model does not. The labels' values play no part."""
        return (self.origin == 0).any() if self.first_before_selection is None else self.first_before_selection

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in LOSSES and isinstance(args[1], TrackedLabels):
            return _answer(func, *args, **(kwargs or {}))
        return _follow(func, args, kwargs or {})


def track(plain: Tensor, origin: Tensor, answer: Answer, first: Tensor | None = None) -> TrackedLabels:
    plain = plain.detach()  # Neither of the two may be a view: torch.compile would take one's base for the other's.
    labels = as_subclass(plain, TrackedLabels)
    labels.plain = plain
    labels.origin = origin
    labels.answer = answer
    labels.first_before_selection = first
    return labels


def are_classes(labels: object) -> TypeGuard[Tensor]:
    return isinstance(labels, Tensor) and not labels.is_floating_point() and labels.dtype != torch.bool


def _untracked(value: Any) -> Any:
    return map_arguments(lambda item: item.plain if isinstance(item, TrackedLabels) else item, value)


def _answer(func: Callable[..., Tensor], scores: Any, labels: TrackedLabels, **options: Any) -> Tensor:
    call = LossCall(
        scores=scores,
        labels=labels,
        input_kind=LOSSES[func],
        reduction=options["reduction"],
        ignore_index=options["ignore_index"],
        has_weights_or_smoothing=options.get("weight") is not None or bool(options.get("label_smoothing")),
    )
    return labels.answer(call)


def _follow(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the function on the plain labels, and do the same to their origins if it only rearranges them."""
    result = func(*_untracked(args), **_untracked(kwargs))
    if not args:
        return result
    name = getattr(func, "__name__", "")
    subject, *rest = args
    if name in _JOINS:
        candidates = subject
    elif func is torch.where:
        candidates = rest
    else:
        candidates = [subject]
    source = next((item for item in candidates if isinstance(item, TrackedLabels)), None)
    if source is None or not (name in _WRITES or are_classes(result)):
        return result

    first = source.holds_first() if _selects_by_value(name, rest) else source.first_before_selection
    if name in _WRITES:
        *index, written = rest
        func(source.origin, *_untracked(index), written.origin if isinstance(written, TrackedLabels) else NOWHERE)
        source.first_before_selection = first
        return None if result is None else source
    if name in _MOVES:
        move = Tensor.reshape if name == "view" else func
        origin = move(source.origin, *_untracked(rest), **_untracked(kwargs))
    elif name in _JOINS:
        pieces = [item.origin if isinstance(item, TrackedLabels) else _nowhere(item) for item in subject]
        origin = func(pieces, *rest, **kwargs)
    elif name == "pad":
        widths, *_mode_and_value = rest
        origin = F.pad(source.origin, widths, value=NOWHERE)
    elif name in _BLANKS:
        origin = _nowhere(result)
    elif name in _KEEPS and result.shape == source.origin.shape:
        origin = source.origin.to(result.device, copy=result is not source.plain)
    else:
        return result
    return track(result, origin, source.answer, first)


def _selects_by_value(name: str, arguments: list[Any]) -> bool:
    """Whether a tensor chooses the labels, so that the first may be left out because it happens to be ignored."""
    if name not in ("__getitem__", "__setitem__"):
        return name in _SELECTIONS
    index, *_written = arguments
    return any(isinstance(item, Tensor) for item in (index if isinstance(index, tuple) else [index]))


def _nowhere(like: Tensor) -> Tensor:
    return torch.full_like(like, NOWHERE, dtype=torch.int64)
