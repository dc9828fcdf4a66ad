import zlib
from collections import Counter
from pathlib import Path

import pytest

from tests.support import plans
from tests.support.backends import Backend

_INTERPRETED = Backend("triton", "cpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Triton's interpreter is slow. Of a test's cases, the default suite gives it two, and an eighth of the others."""
    seen = Counter()
    for item in items:
        given = getattr(getattr(item, "callspec", None), "params", {})
        backend = given.get("backend", given.get("compiled_backend"))
        if backend == _INTERPRETED and item.path.parent == Path(__file__).parent:
            seen[item.function] += 1
            if seen[item.function] > 2 and zlib.crc32(item.name.encode()) % 8:
                item.add_marker(pytest.mark.slow)


@pytest.fixture
def small_chunks():
    with plans.forced("accumulate"):
        yield


@pytest.fixture(params=plans.PLANS)
def plan(request):
    """The options of a call that takes each plan in turn, in small blocks."""
    with plans.forced(request.param) as options:
        yield options
