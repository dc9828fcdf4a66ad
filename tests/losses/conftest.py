import pytest

from tests.support import plans


@pytest.fixture
def small_chunks():
    with plans.forced("accumulate"):
        yield


@pytest.fixture(params=plans.PLANS)
def plan(request):
    """The options of a call that takes each plan in turn, in small blocks."""
    with plans.forced(request.param) as options:
        yield options
