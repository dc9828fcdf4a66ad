"""The Kullback-Leibler divergence, in each direction. The kernels have a fast path for both."""

import math

import torch
from torch import Tensor

from xentw._compat.torch import detached
from xentw.engine.terms.protocols import Distribution, KernelShares, Parts


class ForwardKL:
    """`sum(t * log(t / s))`: the student covers all that the teacher finds likely."""

    kernel_shares: KernelShares | None = KernelShares(forward=1.0, reverse=0.0)

    def parts(self, s: Distribution, t: Distribution) -> Parts:
        return Parts(values=relative_entropies(t, s), slopes=-t.probs)


class ReverseKL:
    """`sum(s * log(s / t))`: the student avoids all that the teacher finds unlikely."""

    kernel_shares: KernelShares | None = KernelShares(forward=0.0, reverse=1.0)

    def parts(self, s: Distribution, t: Distribution) -> Parts:
        values = relative_entropies(s, t)
        return Parts(values=values, slopes=values)


def relative_entropies(p: Distribution, q: Distribution) -> Tensor:
    """`p * log(p / q)` for each outcome, and 0 where `p` is 0."""
    gap = (p.log_probs - q.log_probs).masked_fill(p.probs == 0, 0)
    return torch.where(gap == math.inf, detached(p.probs), p.probs) * gap  # autograd would make NaN of 0 * inf
