"""Softmax in fp32, with a temperature."""

import math

import torch


def softmax(x: torch.Tensor, dim: int, onnx_trace: bool = False, temperature: float = 1.0) -> torch.Tensor:
    """`softmax(x / temperature)` along `dim`, computed and returned in fp32.

    Args:
        x: scores of any shape and floating dtype. The result has that shape.
        dim: the axis of the classes.
        onnx_trace: accepted for fairseq's callers. The cast is always a step of its own, the form that exports.
        temperature: a finite number above 0. Above 1 it flattens the distribution.

    Example:
        >>> softmax(torch.tensor([1.0, 9.0]).log(), dim=0, temperature=2.0)
        tensor([0.2500, 0.7500])
    """
    return _tempered(x, temperature).softmax(dim)


def log_softmax(x: torch.Tensor, dim: int, onnx_trace: bool = False, temperature: float = 1.0) -> torch.Tensor:
    """`log_softmax(x / temperature)` along `dim`, computed and returned in fp32.

    Args:
        x: scores of any shape and floating dtype. The result has that shape.
        dim: the axis of the classes.
        onnx_trace: accepted for fairseq's callers. The cast is always a step of its own, the form that exports.
        temperature: a finite number above 0. Above 1 it flattens the distribution.

    Example:
        >>> log_softmax(torch.zeros(2, dtype=torch.bfloat16), dim=0)
        tensor([-0.6931, -0.6931])
    """
    return _tempered(x, temperature).log_softmax(dim)


def _tempered(x: torch.Tensor, temperature: float) -> torch.Tensor:
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be a finite number above 0, got {temperature}")
    # The cast comes first, since dividing by a small temperature overflows fp16.
    return x.float() if temperature == 1 else x.float() / temperature
