"""How a call would run, in words for a log."""

from xentw._compat.torch import is_traced
from xentw.engine.arranging import arrange
from xentw.engine.call import Request
from xentw.engine.entry import has_dtensor
from xentw.engine.projection.kept_rows import find_kept_rows
from xentw.engine.projection.plans import Plan, choose_plan
from xentw.engine.projection.sides import sides_of
from xentw.engine.route import Path, choose_route
from xentw.engine.shapes import extent_of


def describe_request(request: Request) -> str:
    if has_dtensor(request):
        return "on each rank's piece"
    if is_traced():
        return "under a tracer"
    call, sources = arrange(request, extent_of(request.input, request.dim, request.options))
    route = choose_route(call, sources)
    backend = f"on the {route.backend} backend"
    if route.path is Path.REFERENCE or not sources.is_fused():
        return backend
    ignore_index = call.options.ignore_index
    kept = find_kept_rows(call, sources, route, None if ignore_index is None else call.target == ignore_index)
    plan = choose_plan(call, sides_of(call, sources), kept.count(), may_keep=route.path is Path.KERNELS)
    return backend if plan is Plan.MEASURE else f'{backend}, by the plan "{plan.value}"'
