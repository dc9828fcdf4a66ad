"""`draw` on each backend, with float64 as the oracle."""

import math

import pytest
import torch

from tests.support.kernels import DTYPES, exact_log_softmax, padded
from xentw.kernels import load_backend


def draw(backend, scores, checked_target, uniform, count, softcap=0.0, scale=1.0):
    kernels = load_backend(backend.name)
    buffer, checked_target = padded(scores, backend.device), checked_target.to(backend.device)
    softmax = kernels.softmax_statistics(buffer, checked_target, softcap=softcap, scale=scale)
    uniform = uniform.to(backend.device)
    drawn = kernels.draw(buffer, softmax, checked_target, uniform, softcap=softcap, scale=scale, count=count).cpu()
    torch.testing.assert_close(buffer.cpu(), scores, rtol=0, atol=0, equal_nan=True)
    assert drawn.shape == (len(scores), count)
    assert drawn.dtype == torch.int64
    assert ((drawn >= 0) & (drawn <= scores.shape[1])).all()
    return drawn


def times_drawn(drawn, classes):
    return torch.zeros(len(drawn), classes + 1).scatter_add_(1, drawn, torch.ones(drawn.shape))[:, :classes].double()


def chances_of(scores, checked_target, count, softcap=0.0, scale=1.0):
    chances = (count * exact_log_softmax(scores, softcap, scale).exp()).clamp(max=1)
    return chances.masked_fill(torch.arange(scores.shape[1]) == checked_target[:, None], 0)


def grid(size):
    return (torch.arange(size) + 0.5) / size


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("softcap", "scale"), [(0.0, 1.0), (4.0, 0.7)])
def test_over_a_grid_each_class_is_drawn_as_often_as_its_chance(compiled_backend, dtype, softcap, scale):
    torch.manual_seed(0)
    size, classes, count = 64, 250, 16
    row = 2 * torch.randn(classes)
    row[[0, 100, 249]], row[30:50] = 7, -math.inf
    scores, target = row.to(dtype).expand(size, classes), torch.full((size,), 100)
    times = times_drawn(draw(compiled_backend, scores, target, grid(size), count, softcap, scale), classes)
    chances = chances_of(scores, target, count, softcap, scale)[0]
    assert times.max() == 1
    assert (times.mean(0) - chances).abs().max() <= 1 / size  # a grid misjudges an interval by under one step
    assert not times[:, chances == 0].any()
    assert times[:, chances == 1].all()


@pytest.mark.parametrize("spread", [0.1, 4.0], ids=["flat", "confident"])
@pytest.mark.parametrize("count", [1, 64, 3000])
def test_long_rows_are_drawn_where_the_running_sum_passes_a_whole_number(compiled_backend, spread, count):
    torch.manual_seed(count)
    classes = 4501
    scores = spread * torch.randn(4, classes)
    target = torch.tensor([int(scores[0].argmax()), classes - 1, classes + 1, 2048])
    uniform = torch.tensor([0, 0.3, 0.7, 1 - 2**-24])
    times = times_drawn(draw(compiled_backend, scores, target, uniform, count), classes)
    chances = chances_of(scores, target, count)
    running = uniform[:, None] + chances.cumsum(1)
    rounding = 2e-6 * count  # of the softmax in float32
    assert (times.cumsum(1) >= (running - rounding).floor()).all()
    assert (times.cumsum(1) <= (running + rounding).floor()).all()
    assert times.max() <= 1
    assert times[chances == 1].all()
    assert not times[chances == 0].any()


def test_small_chances_are_not_lost_behind_large_ones(compiled_backend):
    classes, count = 4501, 64
    scores = torch.full((2, classes), -14.0)  # in float32, 32 plus such a chance is 32
    scores[:, :32] = 0
    target = torch.full((2,), classes + 1)
    tail = float(chances_of(scores, target, count)[0, 32:].sum())
    drawn = draw(compiled_backend, scores, target, torch.tensor([1 - tail / 2, 1 - 1.01 * tail]), count)
    first, second = ([c for c in row if 32 <= c < classes] for row in drawn.tolist())
    assert first == [pytest.approx((32 + classes) / 2, abs=2)]
    assert second == []


def test_rows_that_have_nothing_to_draw_leave_the_others_alone(compiled_backend):
    classes = 300
    scores = torch.zeros(6, classes)
    scores[1], scores[2, 200], scores[3], scores[4, 5] = math.nan, math.nan, -math.inf, math.inf
    target = torch.tensor([classes, classes, 0, 0, 0, classes + 1])
    drawn = draw(compiled_backend, scores, target, torch.full((6,), 0.505), count=3)
    assert (drawn[:2] == classes).all()
    assert sorted(drawn[5].tolist()) == [49, 149, 249]


def test_no_rows(compiled_backend):
    draw(compiled_backend, torch.zeros(0, 9), torch.zeros(0, dtype=torch.int64), torch.zeros(0), count=4)
