"""The work that a step does, seen through the profiler. A dispatch mode would see one operator."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile, record_function

_FREE = "empty empty_like new_empty new_empty_strided empty_strided set_ _has_compatible_shallow_copy_type _unsafe_view"
_FREE = {*_FREE.split(), "unsafe_split_with_sizes"}


def _multiplications_in(product):
    shapes = product.input_shapes if product.name == "aten::mm" else product.input_shapes[1:]  # after the summand
    (rows, depth), (_, columns), *_ = shapes
    return rows * depth * columns


@contextlib.contextmanager
def watch_work():
    """Counts the multiplications in matmuls, and finds the largest allocation, in float32s."""
    watch = SimpleNamespace()
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, profile_memory=True) as record:
        yield watch
    products = [event for event in record.events() if event.name in ("aten::mm", "aten::addmm", "aten::addmm_")]
    watch.multiplications = sum(map(_multiplications_in, products))
    watch.largest = (
        max(event.self_cpu_memory_usage for event in record.events() if event.name.startswith("aten::")) // 4
    )


def _may_be_a_view(name):
    """If such an operator, like `reshape` or `to`, has to copy, it calls another to do so."""
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(getattr(packet, overload).is_view for overload in packet.overloads())


def launches_of(step):
    """The outermost operators that compute, and the kernels, of a step in Triton's interpreter."""
    from triton.runtime.interpreter import GridExecutor

    def marked(self, *arguments, run=GridExecutor.__call__, **options):
        with record_function("aten::kernel"):
            return run(self, *arguments, **options)

    def work(event):
        space, _, name = event.name.partition("::")
        if space == "aten" and name in _FREE:
            return []
        if space == "aten" and not _may_be_a_view(name):
            return [name]
        return [item for child in event.cpu_children for item in work(child)]

    with mock.patch.object(GridExecutor, "__call__", marked), profile(activities=[ProfilerActivity.CPU]) as record:
        step()
    return [item for event in record.events() if event.cpu_parent is None for item in work(event)]
