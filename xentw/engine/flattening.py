"""Sources and their gradients as flat lists of tensors, which is all that autograd and operators can take."""

from collections.abc import Sequence

from torch import Tensor

from xentw.engine.call import CallGradients, SourceGradients, Sources
from xentw.engine.sources import Ensemble, Projection, Source

SOURCE_NAMES = ("first", "first_weight", "first_bias", "second", "second_weight", "second_bias")

FlatTensors = Sequence[Tensor | None]  # one for each of SOURCE_NAMES


def flatten_sources(sources: Sources) -> FlatTensors:
    """An ensemble is left out: it has any number of tensors, and gets no gradient."""
    return _flatten(sources.first) + _flatten(sources.second)


def unflatten_sources(tensors: FlatTensors, ensemble: Ensemble | None = None) -> Sources:
    first, first_weight, first_bias, second, second_weight, second_bias = tensors
    assert first is not None
    first_source = _unflatten(first, first_weight, first_bias)
    if second is None:
        return Sources(first_source, ensemble)
    return Sources(first_source, _unflatten(second, second_weight, second_bias))


def flatten_gradients(gradients: CallGradients) -> FlatTensors:
    first, second = gradients.first, gradients.second
    if second is None:
        return (first.rows, first.weight, first.bias, None, None, None)
    return (first.rows, first.weight, first.bias, second.rows, second.weight, second.bias)


def unflatten_gradients(tensors: FlatTensors) -> CallGradients:
    first, first_weight, first_bias, second, second_weight, second_bias = tensors
    return CallGradients(
        SourceGradients(rows=first, weight=first_weight, bias=first_bias),
        SourceGradients(rows=second, weight=second_weight, bias=second_bias),
    )


def _flatten(source: Source | Ensemble | None) -> tuple[Tensor | None, ...]:
    if isinstance(source, Projection):
        return (source.hidden, source.weight, source.bias)
    if source is None or isinstance(source, Ensemble):
        return (None, None, None)
    return (source, None, None)


def _unflatten(rows: Tensor, weight: Tensor | None, bias: Tensor | None) -> Source:
    return rows if weight is None else Projection(rows, weight, bias)
