"""The GPU backend: Triton kernels. With TRITON_INTERPRET=1 they run on CPU tensors, slowly, for tests."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from xentw.kernels.cuda import tiles
from xentw.kernels.interface import Coefficients, Rows, Statistics, empty_statistics, is_planar

# Up to this many classes: the rows and classes of a tile, and the warps. A fixed table, so that no step is spent on
# autotuning. A tile has several rows, so that the mass vector is not read more often than the scores are.
_ROW_TILES = ((32, (64, 32, 4)), (256, (16, 256, 4)), (4096, (4, 1024, 4)), (math.inf, (4, 2048, 8)))
_PLANAR_TILE = (512, 4, 4)
_VECTOR_BYTES = 16


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    interpreted = not isinstance(tiles.statistics, triton.JITFunction)
    if device.type == "cuda" or (interpreted and device.type == "cpu"):
        return None
    return f"it runs on CUDA, and the input is on {device}"


def statistics(call: Rows, find_best: bool) -> Statistics:
    result = empty_statistics(call.target, find_best)
    outputs = (*result[:4], result.best if find_best else None)
    _launch(tiles.statistics, call, outputs, split_classes=False)
    return result


def gradient(call: Rows, maximum: Tensor, log_sum: Tensor, coefficients: Coefficients, out: Tensor) -> None:
    out_stride = out.stride(2 if is_planar(call.scores) else 1)
    _launch(tiles.gradient, call, (maximum, log_sum, *coefficients, out, out_stride), split_classes=True)


def launch_settings(scores: Tensor) -> dict[str, int]:
    """The kernels' compile-time arguments, and `num_warps`."""
    classes, planar = scores.shape[2], is_planar(scores)
    rows, block, warps = _PLANAR_TILE if planar else next(tile for most, tile in _ROW_TILES if classes <= most)
    # By itself, Triton uses wide loads only for multiples of 16, and fairseq pads its dictionaries to multiples of 8.
    vector = 1 if planar else math.gcd(classes, *scores.stride()[:2], _VECTOR_BYTES // scores.dtype.itemsize)
    threads = 1 if planar else min(32 * warps, block // vector)
    sizes = {"CLASSES": classes, "ROWS": rows, "BLOCK": block, "THREADS": threads, "VECTOR": vector}
    return sizes | {"PLANAR": planar, "num_warps": warps}


def _launch(kernel: Any, call: Rows, others: tuple[Any, ...], split_classes: bool) -> None:
    scores = call.scores
    if scores.numel() == 0:
        return
    groups, positions, classes = scores.shape
    settings = launch_settings(scores)
    programs = groups * triton.cdiv(positions, settings["ROWS"])
    if split_classes:
        programs *= triton.cdiv(classes, settings["BLOCK"])
    inputs = (scores, positions, *scores.stride(), call.target, call.mass, float(call.scale))
    with torch.cuda.device_of(scores):
        kernel[(programs,)](*inputs, *others, NORMALIZE=call.normalize, **settings)
