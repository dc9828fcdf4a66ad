"""Which way each kind of call takes."""

import contextlib

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad

import xentw
from xentw.engine.arranging import arrange
from xentw.engine.call import Call
from xentw.engine.route import Route, choose_route

WATCHERS = {"nothing": contextlib.nullcontext, "a tracer": FakeTensorMode, "forward mode": forward_ad.dual_level}

# what is given, the backend that is named, what watches -> the route, may_read_values, may_wait
ROUTES = [
    ("logits", "auto", "nothing", Route.KERNELS, True, False),
    ("logits", "lean", "nothing", Route.KERNELS, False, False),
    ("logits", "reference", "nothing", Route.REFERENCE, True, False),
    ("float64", "auto", "nothing", Route.REFERENCE, True, False),
    ("meta", "auto", "nothing", Route.KERNELS, False, False),
    ("soft targets", "auto", "nothing", Route.REFERENCE, True, False),
    ("projection", "auto", "nothing", Route.KERNELS, True, False),
    ("projection", "lean", "nothing", Route.KERNELS, False, True),
    ("projection", "reference", "nothing", Route.KERNELS, True, False),
    ("logits", "auto", "a tracer", Route.OPERATOR, False, False),
    ("logits", "lean", "a tracer", Route.REFERENCE, False, False),
    ("float64", "auto", "a tracer", Route.REFERENCE, False, False),
    ("soft targets", "auto", "a tracer", Route.REFERENCE, False, False),
    ("projection", "lean", "a tracer", Route.OPERATOR, False, False),
    ("logits", "cpu", "forward mode", Route.REFERENCE, False, False),
    ("projection", "auto", "forward mode", Route.REFERENCE, False, False),
]


@pytest.mark.parametrize(("given", "named", "watcher", "route", "may_read_values", "may_wait"), ROUTES)
def test_routes(given, named, watcher, route, may_read_values, may_wait):
    with WATCHERS[watcher]():
        device = "meta" if given == "meta" else "cpu"
        scores = torch.zeros(2, 3, dtype=torch.float64 if given == "float64" else torch.float32, device=device)
        target = scores if given == "soft targets" else torch.zeros(2, dtype=torch.int64, device=device)
        source = xentw.Projection(scores, torch.zeros(3, 3)) if given == "projection" else scores
        call = Call(target=target, backend=named)
        assert choose_route(call, arrange(call, source, None)) is route
    assert (call.may_read_values, call.may_wait) == (may_read_values, may_wait)


@pytest.mark.parametrize(("classes", "backend"), [(2**24 - 2, "cpu"), (2**24 - 1, "lean")])
def test_auto_leaves_the_cpus_kernels_where_they_have_too_many_classes(classes, backend):
    call = Call(target=torch.tensor([0]))
    choose_route(call, arrange(call, torch.zeros(()).expand(1, classes), None))
    assert call.backend == backend
