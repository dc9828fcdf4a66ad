"""Labels that know where each of them came from, and that answer the model's call of its cross entropy."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100  # transformers' label for a position with no loss
NOWHERE = -1  # the origin of a label that the model made up, such as the padding after a shift
LOSSES = {F.cross_entropy: "logits", F.nll_loss: "log_probs"}

_MOVES = frozenset(
    "__getitem__ contiguous expand flatten flip index_select masked_select narrow permute repeat reshape roll squeeze "
    "t transpose unsqueeze view".split()
)
_KEEPS = frozenset("clamp clamp_ clone cpu cuda detach int long masked_fill masked_fill_ to type type_as where".split())
_BLANKS = frozenset("empty_like full_like new_empty new_full new_ones new_zeros ones_like zeros_like".split())
_JOINS = frozenset("cat concat concatenate hstack stack".split())
_WRITES = frozenset("__setitem__ copy_".split())


class TrackedLabels(Tensor):
    """Acts as `plain`. What only rearranges labels is done to `origin` too; any other result is an ordinary tensor."""

    plain: Tensor
    origin: Tensor  # each label's index in the batch's flattened labels
    answer: Callable[..., Tensor]  # takes the scores, these labels, the kind of the scores, and torch's options
    first_before_selection: Tensor | None

    def holds_first(self) -> Tensor:
        """Whether the model scores a row's first label, as a causal model does not. The labels' values play no part."""
        return (self.origin == 0).any() if self.first_before_selection is None else self.first_before_selection

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(func, args, kwargs or {})


def track(plain: Tensor, origin: Tensor, answer: Callable[..., Tensor], first: Tensor | None = None) -> TrackedLabels:
    plain = plain.detach()  # Neither of the two may be a view: torch.compile would take one's base for the other's.
    labels = Tensor._make_subclass(TrackedLabels, plain)
    labels.plain, labels.origin, labels.answer, labels.first_before_selection = plain, origin, answer, first
    return labels


def are_classes(labels: object) -> bool:
    return isinstance(labels, Tensor) and not labels.is_floating_point() and labels.dtype != torch.bool


def map_arguments(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map_arguments(function, item) for item in value)
    if type(value) is dict:
        return {key: map_arguments(function, item) for key, item in value.items()}
    return function(value)


def untracked(value: Any) -> Any:
    return map_arguments(lambda item: item.plain if isinstance(item, TrackedLabels) else item, value)


def _dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in LOSSES and isinstance(args[1], TrackedLabels):
        return args[1].answer(args[0], args[1], LOSSES[func], kwargs)
    result = func(*untracked(args), **untracked(kwargs))
    name = getattr(func, "__name__", "")
    sources = args[0] if name in _JOINS and args else args[1:] if func is torch.where else args[:1]
    source = next((item for item in sources if isinstance(item, TrackedLabels)), None)
    if source is None or not (name in _WRITES or are_classes(result)):
        return result

    index = args[1] if name in ("__getitem__", "__setitem__") else ()
    by_value = any(isinstance(item, Tensor) for item in (index if isinstance(index, tuple) else [index]))
    first = source.holds_first() if by_value or name == "masked_select" else source.first_before_selection
    if name in _WRITES:
        func(source.origin, *untracked(args[1:-1]), args[-1].origin if isinstance(args[-1], TrackedLabels) else NOWHERE)
        source.first_before_selection = first
        return None if result is None else source
    if name in _MOVES:
        move = Tensor.reshape if name == "view" else func
        origin = move(source.origin, *untracked(args[1:]), **untracked(kwargs))
    elif name in _JOINS:
        pieces = [item.origin if isinstance(item, TrackedLabels) else _nowhere(item) for item in sources]
        origin = func(pieces, *args[1:], **kwargs)
    elif name == "pad":
        origin = F.pad(source.origin, args[1], value=NOWHERE)
    elif name in _BLANKS:
        origin = _nowhere(result)
    elif name in _KEEPS and result.shape == source.origin.shape:
        origin = source.origin.to(result.device, copy=result is not source.plain)
    else:
        return result
    return track(result, origin, source.answer, first)


def _nowhere(like: Tensor) -> Tensor:
    return torch.full_like(like, NOWHERE, dtype=torch.int64)
