"""Jensen-Shannon: `beta * KL(t, m) + (1 - beta) * KL(s, m)`, with the mixture `m = beta * t + (1 - beta) * s`."""

import torch
from torch import Tensor

from xentw.checks import check_number
from xentw.engine.terms.protocols import Distribution, KernelShares, Parts


class JensenShannon:
    def __init__(self, beta: float) -> None:
        check_number("jsd_beta", beta, most=1)
        if beta in (0, 1):
            raise ValueError(f"jsd_beta must be between 0 and 1, since at {beta} the divergence is always 0")
        self.beta = beta
        self.kernel_shares: KernelShares | None = KernelShares(forward=beta, reverse=1 - beta, mixture=beta)

    def parts(self, s: Distribution, t: Distribution) -> Parts:
        mixture = torch.lerp(s.probs, t.probs, self.beta)
        log_mixture = (mixture + torch.finfo(mixture.dtype).tiny).log()  # finite, even where both are 0
        of_student = (1 - self.beta) * _against(s, log_mixture)
        values = torch.add(of_student, _against(t, log_mixture), alpha=self.beta)
        return Parts(values=values, slopes=of_student)  # The slopes through the mixture cancel.


def _against(p: Distribution, log_mixture: Tensor) -> Tensor:
    """`p * log(p / m)`. Where `p` is 0, the floor keeps the product 0."""
    return p.probs * (p.log_probs.clamp(min=-1e4) - log_mixture)
