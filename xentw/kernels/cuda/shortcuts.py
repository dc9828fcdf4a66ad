"""Steps that the engine takes in plain torch on other backends, and that would cost a GPU dozens of launches.

The engine's objectives and terms define what they compute. Scores are positions x classes, side by side. Entries are
contiguous, positions x K, with K up to `MOST_ENTRIES`.
"""

import torch
from torch import Tensor
from triton.runtime import KernelInterface

from xentw.kernels import cuda
from xentw.kernels.cuda import entries, launching, tiles
from xentw.kernels.cuda.launching import Arguments, launch_entries
from xentw.kernels.interface import (
    REST_ROUNDING,
    SAVED_EXCESS,
    SAVED_PADDING,
    SAVED_ROUNDING,
    GradOutput,
    PairFormula,
    RowFormula,
    RowStatistics,
)
from xentw.kernels.tables import ExtraGradientTable, RowTable, TopKTable

_TERM_BLOCK = 128


def apply_row_terms(table: RowTable, scale: float, focal_gamma: float, z_loss: float) -> None:
    """Apply the focal term and then the z-loss, in place."""
    count = table.buffer.shape[1]
    arguments: Arguments = {
        "table": table.buffer,
        "count": count,
        "scale": scale,
        "focal_gamma": float(focal_gamma) or None,
        "z_loss": float(z_loss) or None,
        "BLOCK": _TERM_BLOCK,
    }
    launching.run(tiles.row_terms, arguments, beside=table.buffer, programs=-(-count // _TERM_BLOCK), warps=4)


def top_k_statistics(
    scores: Tensor,
    classes: Tensor,
    log_probs: Tensor,
    log_rest: Tensor | None,
    rows: RowStatistics,
    formula: RowFormula,
    pair: PairFormula,
) -> tuple[TopKTable, Tensor]:
    """The divergence from a saved teacher, and its gradient along the capped scores of the K, as K x positions.

    The scores are written to, and are as they were afterwards.
    """
    count, width = classes.shape
    hidden = torch.empty_like(log_probs)
    teacher: Arguments = {
        "entries": classes,
        "log_probs": log_probs,
        "hidden": hidden,
        "CLASSES": scores.shape[1],
        "PADDING": SAVED_PADDING,
    }
    launch_entries(entries.hide, scores, width, teacher)
    others = cuda.softmax_statistics(scores, rows.checked_target, softcap=formula.softcap, scale=pair.scale)
    table, per_entry = hidden.new_empty(TopKTable.height, count), hidden.new_empty(width, count)
    arguments: Arguments = {
        "log_rest": log_rest,
        "others": others.buffer,
        "table": rows.table.buffer,
        "checked_target": rows.checked_target,
        "top_k_table": table,
        "per_entry": per_entry,
        "softcap": formula.softcap or None,
        "ROUNDING": SAVED_ROUNDING,
        "REST_ROUNDING": REST_ROUNDING,
        "EXCESS": SAVED_EXCESS,
        **teacher,
        **cuda.divergence_arguments(pair),
    }
    launch_entries(entries.compare_with_top_k, scores, width, arguments)
    return TopKTable(table), per_entry


def top_k_gradient(
    scores: Tensor,
    classes: Tensor,
    log_probs: Tensor,
    rows: RowStatistics,
    table: TopKTable,
    per_entry: Tensor,
    formula: RowFormula,
    pair: PairFormula,
    grad_output: GradOutput,
    *,
    first_class: int,
    overwrite: bool,
) -> Tensor:
    """The gradient of the whole loss, at the classes from `first_class` on."""
    arguments: Arguments = {
        "first_class": first_class,
        "log_probs": log_probs,
        "checked_target": rows.checked_target,
        "top_k_table": table.buffer,
        "per_entry": per_entry,
        "own_share": pair.own_share,
        "PADDING": SAVED_PADDING,
        **cuda.gradient_arguments(formula, grad_output),
    }
    return _gradient(entries.top_k_gradient, arguments, scores, classes, rows, formula, pair.scale, overwrite)


def chosen_statistics(
    scores: Tensor, chosen: Tensor, formula: RowFormula, *, entropy: bool
) -> tuple[RowStatistics, Tensor, Tensor | None]:
    """The rows, whose `loss` is their logsumexp; the log-probabilities, as K x positions; and the entropy if asked."""
    count, width = chosen.shape
    target = chosen if width == 1 else None  # Of several classes a row, a launch would have to find the ignored rows.
    softmax = cuda.softmax_of_kept_rows(scores, target, formula.ignore_index, formula.softcap, formula.scale).buffer
    table, log_probs = softmax.new_empty(RowTable.height, count), softmax.new_empty(width, count)
    checked_target, entropies = chosen.new_empty(count), softmax.new_empty(count) if entropy else None
    arguments: Arguments = {
        "entries": chosen,
        "softmax": softmax,
        "table": table,
        "checked_target": checked_target,
        "per_entry": log_probs,
        "entropy": entropies,
        "ignore_index": formula.ignore_index,
        "scale": formula.scale,
        "softcap": formula.softcap or None,
        "CLASSES": scores.shape[1],
    }
    launch_entries(entries.score_chosen, scores, width, arguments)
    return RowStatistics(table=RowTable(table), checked_target=checked_target), log_probs, entropies


def chosen_gradient(
    scores: Tensor,
    chosen: Tensor,
    rows: RowStatistics,
    entropy: Tensor | None,
    formula: RowFormula,
    upstream: Tensor,
    *,
    ignore_index: int,
    first_class: int,
    overwrite: bool,
) -> Tensor:
    """At the classes from `first_class` on. `upstream` has K lines, then the logsumexp's, and perhaps the entropy's."""
    arguments: Arguments = {
        "first_class": first_class,
        "entropy": entropy,
        "ignore_index": ignore_index,
        "scale": formula.scale,
        "softcap": formula.softcap or None,
        "grad_values": upstream,
    }
    extra_scale = None if entropy is None else formula.scale
    return _gradient(entries.chosen_gradient, arguments, scores, chosen, rows, formula, extra_scale, overwrite)


def _gradient(
    kernel: KernelInterface,
    arguments: Arguments,
    scores: Tensor,
    classes: Tensor,
    rows: RowStatistics,
    formula: RowFormula,
    extra_scale: float | None,
    overwrite: bool,
) -> Tensor:
    """Run a kernel that computes the gradient at the entries and the tables for the rest, and then write both."""
    count, width = classes.shape
    scaled = torch.empty_like(rows.table.buffer)
    extra = None if extra_scale is None else scaled.new_empty(ExtraGradientTable.height, count)
    is_target = width == 1 and kernel is entries.chosen_gradient
    columns, values = torch.empty_like(classes), None if is_target else scaled.new_empty(count, width)
    arguments.update(classes=scores.shape[1], entries=classes, table=rows.table.buffer)
    arguments.update(scaled_table=scaled, extra=extra, columns=columns, values=values)
    launch_entries(kernel, scores, width, arguments)

    rows = RowStatistics(table=RowTable(scaled), checked_target=columns if is_target else rows.checked_target)
    if extra is None or extra_scale is None:
        out = cuda.row_gradient(scores, rows, formula, GradOutput(), overwrite=overwrite)
    else:
        table = ExtraGradientTable(extra)
        out = cuda.extended_gradient(scores, rows, formula, table, extra_scale=extra_scale, overwrite=overwrite)
    if not is_target:
        launch_entries(entries.put, out, width, {"entries": columns, "values": values})
    return out
