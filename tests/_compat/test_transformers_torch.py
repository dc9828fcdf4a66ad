import torch
from torch import nn

from xentw._compat.transformers_torch import HookCounts, as_subclass, hooks_of, hooks_of_every_module


def nothing(*_):
    return None


def test_hooks_are_counted():
    module = nn.Linear(1, 1)
    assert hooks_of(module) == hooks_of_every_module() == HookCounts()
    module.register_forward_pre_hook(nothing)
    module.register_full_backward_hook(nothing)
    module.register_full_backward_pre_hook(nothing)
    assert hooks_of(module) == HookCounts(before_forward=1, in_backward=2)
    with nn.modules.module.register_module_forward_hook(nothing):
        assert hooks_of_every_module() == HookCounts(after_forward=1)


def test_a_subclass_shares_the_numbers_and_is_no_view():
    class Marked(torch.Tensor):
        pass

    tensor = torch.zeros(2)
    marked = as_subclass(tensor, Marked)
    assert isinstance(marked, Marked)
    assert marked.data_ptr() == tensor.data_ptr()
    assert marked._base is None
