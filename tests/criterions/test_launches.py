"""What the criterion costs a GPU, counted in Triton's interpreter."""

import sys

import pytest
import torch

from tests.criterions.test_label_smoothed import REPORTS, WORDS, Echo, criterion_for
from tests.support.counting import launches_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists for Linux only")

SYNCS = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "masked_select"}


def launches(**flags):
    criterion = criterion_for(WORDS, class_weight_scheme="inverse", loss_backend="triton", **flags)
    logits = torch.randn(3, 4, 10, dtype=torch.bfloat16, requires_grad=True)
    sample = {"net_input": {"logits": logits}, "target": torch.arange(12).view(3, 4) % 10, "ntokens": 10}

    def step():
        torch.autograd.grad(criterion(Echo(), sample).loss, logits)

    step()  # which also makes the plan
    return launches_of(step)


def test_the_criterion_takes_the_launches_that_the_manual_states_and_never_waits():
    plain, reporting = launches(), launches(**REPORTS)
    assert plain.count("kernel") >= 2
    assert len(plain) == 6, plain
    assert len(reporting) == 20, reporting
    assert not SYNCS & {*plain, *reporting}
