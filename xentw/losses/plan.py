"""The options, turned into what the kernels take. A convention is a choice of `a`, `b` and `mass`.

A plan computes nothing on the device, since the kernels sum the mass as they go. So it is made for each call, and
cannot go stale when a module's weights are changed in place.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from xentw.engine.options import Options
from xentw.kernels import choose_backend
from xentw.kernels.interface import NO_INDEX, Pair, Rule, arithmetic_dtype
from xentw.losses.shards import Shard


class Plan(NamedTuple):
    options: Options
    rule: Rule
    pair: Pair | None
    dtypes: list[torch.dtype]  # of each side's scores
    backend: str
    looks: bool  # values may be read: to raise for a bad one, and to skip ignored rows
    shard: Shard | None  # if other ranks have other classes
    one_head: bool = False  # a pair shares its weight and bias, and the first side gets their whole gradient


def make_plan(
    options: Options, classes: int, dtypes: list[torch.dtype], device: torch.device, shard: Shard | None = None
) -> Plan:
    paired = len(dtypes) > 1
    backend = choose_backend(options.backend, device, dtypes[0], paired)
    if paired and backend != choose_backend(options.backend, device, dtypes[1], paired):
        backend = "lean"
    # Ranks must agree on their collectives, whatever values each holds.
    looks = shard is None and (backend == "cpu" or (backend == "reference" and device.type == "cpu"))
    rule = make_rule(options, shard.classes if shard else classes, arithmetic_dtype(dtypes[0]), device)
    pair = make_pair(options) if paired else None
    return Plan(options, rule, pair, dtypes, backend, looks, shard if shard and shard.groups else None)


def make_rule(options: Options, classes: int, dtype: torch.dtype, device: torch.device) -> Rule:
    smoothing, convention, prior = float(options.label_smoothing), options.convention, options.smoothing_prior
    ignore_index = NO_INDEX if options.ignore_index is None else int(options.ignore_index)
    pad = ignore_index if 0 <= ignore_index < classes and convention in ("nonpad", "weighted") else -1
    confidence, weighted = 1 - smoothing, convention in ("nonpad", "fairseq")
    if not weighted:  # the weights are inside the smoothing term
        prior = options.weight
    relative = prior is not None and convention != "torch" and smoothing > 0
    if convention == "fairseq":
        share = smoothing / max(classes - 1, 1)
        confidence -= share
    else:
        share = smoothing if relative else smoothing / max(classes - (1 if pad >= 0 else 0), 1)
    class_weight = None if options.weight is None else contiguous(options.weight, dtype, device)
    # A copy, because the backward pass reads it, and by then the caller may have changed it.
    prior = None if prior is None or not smoothing else contiguous(prior, dtype, device).clone()
    scale, softcap = 1 / float(options.temperature), float(options.softcap or 0)
    normalize = options.input_kind == "logits" or scale != 1
    return Rule(
        class_weight, prior, ignore_index, pad, confidence, share, scale, softcap, normalize, relative, weighted
    )


def make_pair(options: Options) -> Pair:
    alpha = float(options.alpha)
    if options.divergence == "rdrop":
        return Pair(1 / float(options.temperature), 0.5, 0.5, 1.0, alpha, both=True)
    temperature = float(options.distillation_temperature)
    shares = (temperature**2, 0.0) if options.divergence == "forward_kl" else (0.0, temperature**2)
    return Pair(1 / temperature, *shares, 1 - alpha, alpha, both=False)


def contiguous(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    return (tensor if tensor.dtype == dtype and tensor.device == device else tensor.to(device, dtype)).contiguous()
