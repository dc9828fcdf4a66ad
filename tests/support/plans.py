"""Making a small problem take the plans that large ones do."""

import contextlib
from unittest import mock

from xentw.engine.projection import plans

PLANS = ("keep", "accumulate", "recompute")


def small_budget(rows=6, class_multiple=16):
    return plans.Budget(block_bytes=0, fewest_rows=rows, class_multiple=class_multiple)


@contextlib.contextmanager
def forced(plan, **sizes):
    """Yields the options that complete the choice. A call that cannot accumulate recomputes, as a large one would."""
    budget = small_budget(**sizes)
    with mock.patch.multiple(
        plans, CPU_BUDGET=budget, DEVICE_BUDGET=budget, _keeping_takes_less=lambda *_: plan == "keep"
    ):
        yield {"recompute": plan == "recompute"}


def always_waiting():
    """Every backend finds the ignored rows, as it does for a large call."""
    return mock.patch.object(plans, "WORTH_A_WAIT", 0)
