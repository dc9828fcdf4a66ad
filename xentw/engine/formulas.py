"""The options, turned into what the kernels take. A convention is a choice of `a`, `b` and `mass`.

A formula computes nothing on the device, since the kernels sum the mass as they go. So it is made for each call, and
cannot go stale when a module's weights are changed in place.
"""

import dataclasses

import torch
from torch import Tensor

from xentw.engine.call import Call
from xentw.kernels.interface import NO_INDEX, RowFormula, arithmetic_dtype


def row_formula(call: Call) -> RowFormula:
    """Over all classes, on whichever ranks they are."""
    options = call.options
    classes = call.classes if call.shard is None else call.shard.all_classes
    smoothing = float(options.label_smoothing)
    ignore_index = NO_INDEX if options.ignore_index is None else int(options.ignore_index)
    pad = ignore_index if 0 <= ignore_index < classes else -1
    confidence = 1 - smoothing

    if options.convention in ("nonpad", "weighted"):  # a mean over the classes but the pad
        weighs_smoothing = options.convention == "nonpad"
        prior = options.smoothing_prior if weighs_smoothing else options.weight
        divides_by_mass = prior is not None and smoothing > 0
        count = classes - 1 if pad >= 0 else classes
        share = smoothing if divides_by_mass else smoothing / max(count, 1)
    elif options.convention == "fairseq":
        weighs_smoothing, divides_by_mass = True, False
        prior, pad = None, -1
        share = smoothing / max(classes - 1, 1)
        confidence -= share
    elif options.convention == "torch":
        weighs_smoothing, divides_by_mass = False, False
        prior, pad = options.weight, -1
        share = smoothing / max(classes, 1)
    else:
        raise ValueError(f"there is no convention {options.convention!r}")

    scale = 1 / float(options.temperature)
    return RowFormula(
        class_weight=None if options.weight is None else _class_vector(options.weight, call),
        # A copy, because the backward pass reads it, and by then the caller may have changed it.
        prior=None if prior is None or not smoothing else _class_vector(prior, call).clone(),
        ignore_index=ignore_index,
        pad=pad,
        confidence=confidence,
        share=share,
        scale=scale,
        softcap=float(options.softcap or 0),
        normalize=options.input_kind == "logits" or scale != 1,
        divides_by_mass=divides_by_mass,
        weighs_smoothing=weighs_smoothing,
    )


def narrowed(formula: RowFormula, first: int, count: int) -> RowFormula:
    """For kernels that see the `count` classes from `first` on as all there are."""
    return dataclasses.replace(
        formula,
        class_weight=None,
        prior=None if formula.prior is None else formula.prior[first : first + count].clone(),  # an aligned copy
        ignore_index=formula.ignore_index - first,
        pad=formula.pad - first if first <= formula.pad < first + count else -1,
    )


def narrowed_target(checked_target: Tensor, classes: int, first: int, count: int) -> Tensor:
    """A checked target among `classes`, as one among the `count` from `first` on."""
    own = checked_target - first
    own = own.masked_fill((own < 0) | (own >= count), count + 1)
    return own.masked_fill(checked_target == classes, count)


def _class_vector(vector: Tensor, call: Call) -> Tensor:
    dtype: torch.dtype = arithmetic_dtype(call.dtype)
    if vector.dtype != dtype or vector.device != call.target.device:
        vector = vector.to(call.target.device, dtype)
    return vector.contiguous()
