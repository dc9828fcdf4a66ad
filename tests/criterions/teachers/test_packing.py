import pytest
import torch

from xentw import TopK
from xentw.criterions.teachers.packing import MOST_CLASSES, pack, unpack


def round_trip(log_probs, k, class_count):
    """The top `k` before and after, with the classes moved to the top of a vocabulary of `class_count`."""
    values, classes = log_probs.topk(k)
    log_rest = log_probs.scatter(-1, classes, -torch.inf).logsumexp(-1)
    top = TopK(class_count - 1 - classes, values, log_rest)
    packed = pack(top, class_count)
    assert packed.nbytes == 5 * classes.numel()
    again = unpack(packed, class_count)
    assert torch.equal(again.classes.long(), top.classes)
    return top, again


def distributions(scale):
    generator = torch.Generator().manual_seed(0)
    return (scale * torch.randn(50, 300, generator=generator, dtype=torch.float64)).log_softmax(-1)


@pytest.mark.parametrize(("class_count", "error"), [(2**16, 2e-5), (2**16 + 1, 4e-5), (MOST_CLASSES, 2e-3)])
@pytest.mark.parametrize("scale", [0.1, 3, 8])
def test_each_probability_and_the_rest_keep_their_relative_precision(class_count, error, scale):
    log_probs = distributions(scale)
    before, after = round_trip(log_probs, 32, class_count)
    torch.testing.assert_close(after.log_probs, before.log_probs, rtol=0, atol=error)
    torch.testing.assert_close(after.log_rest, before.log_rest, rtol=0, atol=error)  # down to 1e-8


def test_with_every_class_nothing_is_left_over():
    before, after = round_trip(distributions(5).float(), 300, 300)
    torch.testing.assert_close(after.log_probs.float(), before.log_probs, rtol=0, atol=1e-5)
    assert (1 - after.log_probs.exp().sum(-1)).abs().max() < 1e-14


def test_impossible_classes_and_a_sum_just_above_one_stay_a_distribution():
    top = TopK(
        torch.tensor([[5, 2, 7]] * 2), torch.tensor([[1, 0, 0], [0.7, 0.3000001, 0]]).log(), torch.zeros(2).log()
    )
    probs = unpack(pack(top, 10), 10).log_probs.exp()
    torch.testing.assert_close(probs.float(), top.log_probs.exp(), rtol=0, atol=1e-6)
    assert (probs.sum(-1) <= 1 + 1e-15).all()
