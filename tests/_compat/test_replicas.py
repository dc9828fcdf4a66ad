import pytest
import torch

from tests.support.ranks import call_in_fork, call_on_ranks
from xentw._compat.torch import ignore_in_ddp, xla_has_started


def _parameters_after_wrapping(rank):
    model = torch.nn.ParameterDict({name: torch.tensor([float(rank)]) for name in ("earlier", "later", "shared")})
    ignore_in_ddp(model, ["earlier"])
    ignore_in_ddp(model, ["later"])
    torch.nn.parallel.DistributedDataParallel(model)  # It sends rank 0's parameters to the others.
    return {name: parameter.item() for name, parameter in model.items()}


@pytest.mark.host
def test_ddp_leaves_ignored_parameters_alone():
    _, on_second_rank = call_on_ranks(_parameters_after_wrapping)
    assert on_second_rank == {"earlier": 1, "later": 1, "shared": 0}


def _before_and_after_starting():
    import torch_xla

    before = xla_has_started()
    torch.zeros(1, device=torch_xla.device())
    return before, xla_has_started()


@pytest.mark.xla
def test_importing_torch_xla_does_not_start_it():
    assert call_in_fork(_before_and_after_starting) == (False, True)
