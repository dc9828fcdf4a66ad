import pytest
from torch import nn

from xentw._compat.torch import HOOK_KINDS, hooks_of

REGISTER = {
    "forward_pre_hooks": nn.Module.register_forward_pre_hook,
    "forward_hooks": nn.Module.register_forward_hook,
    "backward_pre_hooks": nn.Module.register_full_backward_pre_hook,
    "backward_hooks": nn.Module.register_full_backward_hook,
}


@pytest.mark.parametrize("kind", HOOK_KINDS)
def test_a_hook_is_found_under_its_own_kind_alone(kind):
    module = nn.Linear(1, 1)
    with REGISTER[kind](module, print):
        assert {each for each in HOOK_KINDS if hooks_of(module, each)} == {kind}
    assert not hooks_of(module, kind)


def test_a_hook_on_every_module_is_found():
    with nn.modules.module.register_module_forward_hook(print):
        assert hooks_of(nn.Linear(1, 1), "forward_hooks") == [print]
