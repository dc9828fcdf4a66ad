"""How a row of scores is computed. `interface` defines the two kernels that every backend supplies."""

from xentw.kernels.choice import BACKENDS, choose_backend, describe_backends, load_backend
from xentw.kernels.interface import Coefficients, Rows, Statistics

__all__ = ["BACKENDS", "Coefficients", "Rows", "Statistics", "choose_backend", "describe_backends", "load_backend"]
