"""Which way each kind of call takes."""

import contextlib

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad

import xentw
from xentw.engine.arranging import arrange
from xentw.engine.call import Request
from xentw.engine.options import Options
from xentw.engine.route import Path, choose_route
from xentw.engine.shapes import extent_of

WATCHERS = {"nothing": contextlib.nullcontext, "a tracer": FakeTensorMode, "forward mode": forward_ad.dual_level}

# what is given, the backend that is named, what watches -> the path, its backend, may_read_values, may_wait
ROUTES = [
    ("logits", "auto", "nothing", Path.KERNELS, "cpu", True, True),
    ("logits", "lean", "nothing", Path.KERNELS, "lean", False, True),
    ("logits", "reference", "nothing", Path.REFERENCE, "reference", True, True),
    ("float64", "auto", "nothing", Path.REFERENCE, "reference", True, True),
    ("meta", "auto", "nothing", Path.KERNELS, "lean", False, False),
    ("soft targets", "auto", "nothing", Path.REFERENCE, "reference", True, False),
    ("projection", "auto", "nothing", Path.KERNELS, "cpu", True, True),
    ("projection", "reference", "nothing", Path.KERNELS, "reference", True, True),
    ("logits", "auto", "a tracer", Path.OPERATOR, "auto", False, False),
    ("logits", "lean", "a tracer", Path.REFERENCE, "reference", False, False),
    ("float64", "auto", "a tracer", Path.REFERENCE, "reference", False, False),
    ("soft targets", "auto", "a tracer", Path.REFERENCE, "reference", False, False),
    ("projection", "lean", "a tracer", Path.OPERATOR, "lean", False, False),
    ("logits", "cpu", "forward mode", Path.REFERENCE, "reference", False, False),
    ("projection", "auto", "forward mode", Path.REFERENCE, "reference", False, False),
]


@pytest.mark.parametrize(("given", "named", "watcher", "path", "backend", "may_read_values", "may_wait"), ROUTES)
def test_routes(given, named, watcher, path, backend, may_read_values, may_wait):
    with WATCHERS[watcher]():
        device = "meta" if given == "meta" else "cpu"
        scores = torch.zeros(2, 3, dtype=torch.float64 if given == "float64" else torch.float32, device=device)
        target = scores if given == "soft targets" else torch.zeros(2, dtype=torch.int64, device=device)
        source = xentw.Projection(scores, torch.zeros(3, 3)) if given == "projection" else scores
        request = Request(options=Options(backend=named), input=source, target=target)
        route = choose_route(*arrange(request, extent_of(source, None, request.options)))
    assert (route.path, route.backend, route.may_read_values, route.may_wait) == (
        path,
        backend,
        may_read_values,
        may_wait,
    )
