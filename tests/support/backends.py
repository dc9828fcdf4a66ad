"""A backend on a device, called with CPU tensors."""

import os
from typing import NamedTuple

import torch

import xentw


class Backend(NamedTuple):
    name: str
    device: str

    def _call(self, function, *arguments, **options):
        def move(value):
            return value.to(self.device) if isinstance(value, torch.Tensor) else value

        options = {key: move(value) for key, value in options.items()}
        return function(*map(move, arguments), backend=self.name, **options).cpu()

    def cross_entropy(self, *arguments, **options):
        return self._call(xentw.cross_entropy, *arguments, **options)

    def linear_cross_entropy(self, *arguments, **options):
        return self._call(xentw.linear_cross_entropy, *arguments, **options)


def gradient_of(loss, *leaves, upstream=None):
    gradients = torch.autograd.grad(loss, leaves, None if upstream is None else upstream.to(loss.dtype))
    return gradients[0] if len(leaves) == 1 else gradients


def use_triton_interpreter():
    """Run Triton kernels on CPU tensors. The interpreter cuts floats off to bfloat16; make it round, as a GPU does."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast = InterpreterBuilder.cast_impl

    def rounding_cast(builder, source, kind):
        if (source.dtype.scalar, kind.scalar) == (tl.float32, tl.bfloat16):
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), kind.scalar)
        return cast(builder, source, kind)

    InterpreterBuilder.cast_impl = rounding_cast
