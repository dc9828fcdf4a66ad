"""A backend on a device, called with CPU tensors."""

import os
import warnings
from typing import NamedTuple

import torch

import xentw


class MovedView(torch.autograd.Function):
    """A copy on a device with the same strides and offset. `.to()` would make a sliced or expanded view dense."""

    @staticmethod
    def forward(ctx, view, device):
        ctx.device = view.device
        view = view.resolve_neg()
        whole = view.as_strided((view.untyped_storage().nbytes() // view.itemsize,), (1,), 0).to(device, copy=True)
        return whole.as_strided(view.shape, view.stride(), view.storage_offset())

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.device), None


class Backend(NamedTuple):
    name: str
    device: str

    def move(self, value):
        if isinstance(value, xentw.Projection):
            return xentw.Projection(self.move(value.hidden), self.move(value.weight), self.move(value.bias))
        if isinstance(value, xentw.TopK):
            return xentw.TopK(*map(self.move, (*value, value.log_rest)), value.temperature)
        if not isinstance(value, torch.Tensor) or value.device.type == self.device:
            return value
        return value.to(self.device) if value.is_contiguous() else MovedView.apply(value, self.device)

    def _call(self, function, *arguments, **options):
        options = {key: self.move(value) for key, value in options.items()}
        return function(*map(self.move, arguments), backend=self.name, **options).cpu()

    def token_scores(self, *arguments, **options):
        found = xentw.token_scores(*map(self.move, arguments), backend=self.name, **options)
        return xentw.TokenScores(*(None if part is None else part.cpu() for part in (*found, found.logsumexp)))

    def cross_entropy(self, *arguments, **options):
        return self._call(xentw.cross_entropy, *arguments, **options)

    def linear_cross_entropy(self, *arguments, **options):
        return self._call(xentw.linear_cross_entropy, *arguments, **options)

    def distillation_loss(self, *arguments, **options):
        return self._call(xentw.distillation_loss, *arguments, **options)

    def rdrop_loss(self, *arguments, **options):
        return self._call(xentw.rdrop_loss, *arguments, **options)

    @property
    def reads_values(self):
        return self.device == "cpu" and self.name in ("cpu", "reference")


class _Finite(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, bias):
        return logits.masked_fill(bias.isinf(), 0)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def as_projection(logits):
    """A Projection that gives these 2-D logits, and their gradient. A column of infinities goes through the bias."""
    values = logits.detach()
    bias = torch.where(values.isinf().all(0), values.sum(0), 0)
    assert not values.masked_fill(bias.isinf(), 0).isinf().any(), "a matmul would turn this infinity into NaN"
    return xentw.Projection(_Finite.apply(logits, bias), torch.eye(logits.shape[1], dtype=logits.dtype), bias)


def gradient_of(loss, *leaves, upstream=None):
    gradients = torch.autograd.grad(loss, leaves, None if upstream is None else upstream.to(loss.dtype))
    return gradients[0] if len(leaves) == 1 else gradients


def use_triton_interpreter():
    """Run Triton kernels on CPU tensors. The interpreter cuts floats off to bfloat16; make it round, as a GPU does."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    cast = InterpreterBuilder.cast_impl

    def rounding_cast(builder, source, kind):
        if (source.dtype.scalar, kind.scalar) == (tl.float32, tl.bfloat16):
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), kind.scalar)
        return cast(builder, source, kind)

    InterpreterBuilder.cast_impl = rounding_cast

    # Half of its time goes to adapting the language again at every call of a helper. Once a launch and module will do.
    adapt, launch, adapted = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def adapt_once(function):
        if function.__module__ not in adapted:
            adapted.add(function.__module__)
            return adapt(function)

    interpreter._patch_lang = adapt_once

    def launch_quietly(*given, **named):
        adapted.clear()
        with warnings.catch_warnings():  # Like a GPU, it computes on with NaN, which NumPy would warn of.
            warnings.simplefilter("ignore", RuntimeWarning)
            return launch(*given, **named)

    interpreter.GridExecutor.__call__ = launch_quietly
