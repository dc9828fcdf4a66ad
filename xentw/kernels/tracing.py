"""Whether code is running on real values, or is being recorded by a compiler."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def is_traced(tensor: Tensor) -> bool:
    """Whether torch.compile, a dispatch mode, `torch.func` or a tensor subclass is watching `tensor`."""
    return (
        torch.compiler.is_compiling()
        or is_in_torch_dispatch_mode()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    )


def can_look_at(tensor: Tensor) -> bool:
    """Whether its values may steer Python. On any device but a CPU, reading one would stall it."""
    return tensor.is_cpu and not is_traced(tensor)
