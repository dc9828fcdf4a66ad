"""How rows of scores are computed. `interface` defines the kernels that every backend supplies."""

from xentw.kernels.choice import BACKENDS, choose_backend, describe_backends, load_backend, load_shortcuts

__all__ = ["BACKENDS", "choose_backend", "describe_backends", "load_backend", "load_shortcuts"]
