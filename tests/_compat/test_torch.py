"""torch's private names are where we look for them, and xentw works when they are not."""

import pytest
import torch

import xentw  # noqa: F401
from tests.support.commands import run
from xentw._compat.torch import missing, version_of


@pytest.mark.host
def test_no_private_name_is_missing():
    assert missing == []
    tensor = torch.zeros(1)
    assert version_of(tensor) < version_of(tensor.add_(1))


def test_the_loss_is_right_after_every_private_name_has_gone():
    code = """
import torch

names = "_len_torch_dispatch_stack _get_dispatch_mode _TorchDispatchModeKey _are_functorch_transforms_active"
kept = {name: vars(torch._C).pop(name) for name in names.split()}
import xentw._compat.torch
vars(torch._C).update(kept)  # for torch's own use

logits = torch.zeros(1, 4, requires_grad=True)
xentw.cross_entropy(logits, torch.tensor([0])).backward()
print(len(xentw._compat.torch.missing), logits.grad)
"""
    assert "5 tensor([[-0.7500,  0.2500,  0.2500,  0.2500]])" in run("python", "-c", code).output
