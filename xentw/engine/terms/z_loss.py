"""z-loss (Chowdhery et al., 2022): `strength * weight * logsumexp ** 2`, which keeps the normaliser near 1."""

from torch import Tensor

from xentw.engine.terms.protocols import Coefficients, Row


class ZLoss:
    def __init__(self, strength: float) -> None:
        self.strength = strength

    def loss(self, row: Row) -> Tensor:
        return row.loss + self.strength * row.weight * row.logsumexp**2

    def coefficients(self, row: Row, before: Coefficients) -> Coefficients:
        along_logsumexp = 2 * self.strength * row.weight * row.logsumexp
        return Coefficients(a=before.a, b=before.b, k=before.k + along_logsumexp)
