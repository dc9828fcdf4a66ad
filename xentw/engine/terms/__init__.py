"""The terms of a loss beyond the smoothed cross entropy, one a file. `protocols.py` says what a term supplies."""

from collections.abc import Callable

from xentw.engine.terms.focal import Focal
from xentw.engine.terms.jensen_shannon import JensenShannon
from xentw.engine.terms.kullback_leibler import ForwardKL, ReverseKL
from xentw.engine.terms.protocols import Divergence, RowTerm
from xentw.engine.terms.z_loss import ZLoss

# What a teacher can be compared by. Each is made from the one parameter that a divergence may have.
_DIVERGENCES: dict[str, Callable[[float], Divergence]] = {
    "forward_kl": lambda _: ForwardKL(),
    "reverse_kl": lambda _: ReverseKL(),
    "jsd": JensenShannon,
}
DIVERGENCES = tuple(_DIVERGENCES)


def make_divergence(name: str, parameter: float) -> Divergence:
    return _DIVERGENCES[name](parameter)


def have_a_kernel(terms: list[RowTerm]) -> bool:
    """Whether Triton's kernel for row terms knows them all."""
    return {type(term) for term in terms} <= {Focal, ZLoss}
