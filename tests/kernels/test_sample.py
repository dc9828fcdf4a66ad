"""The kernels of a sampled gradient on each backend, with float64 as the oracle."""

import math

import pytest
import torch

from tests.support.kernel_inputs import DTYPES, exact_log_softmax, padded
from tests.support.oracle import TOLERANCE, assert_near
from xentw.kernels import load_backend
from xentw.kernels.sample import SampledGradient, SoftmaxGradient

K, A, GAIN = 1.5, 0.75, 0.5


def draw(backend, scores, checked_target, uniform, samples, *, exact_target=False, softcap=0.0, scale=1.0):
    """The entries as a dense gradient, and how often each class has one."""
    (positions, count), device = scores.shape, backend.device
    capped = softcap * (scores.double() / softcap).tanh() if softcap else scores.double()
    maximum = capped.amax(1)
    gradient = SoftmaxGradient(
        maximum=maximum.float().to(device),
        log_sum=-exact_log_softmax(scores, softcap, scale).amax(1).float().to(device),
        k=torch.full((positions,), K, device=device),
        a=torch.full((positions,), A, device=device) if exact_target else None,
        softcap=softcap,
        scale=scale,
        gain=GAIN,
    )
    buffer, shape = padded(scores, device), (positions, exact_target + samples + 2)
    classes = torch.full(shape, -1, dtype=torch.int32, device=device)
    values = torch.full(shape, -1.0, device=device)
    arguments = buffer, gradient, checked_target.to(device), uniform.to(device), classes[:, 1:-1], values[:, 1:-1]
    load_backend(backend.name).draw_entries(*arguments)

    torch.testing.assert_close(buffer.cpu(), scores, rtol=0, atol=0, equal_nan=True)
    assert (classes[:, [0, -1]] == -1).all()
    assert (values[:, [0, -1]] == -1).all()
    classes, values = classes[:, 1:-1].cpu(), values[:, 1:-1].cpu()
    assert not values[classes == count].any()
    return dense(classes, values, count), dense(classes, torch.ones_like(values), count)


def dense(classes, values, count):
    return torch.zeros(len(classes), count + 1).double().scatter_add_(1, classes.long(), values.double())[:, :count]


@pytest.mark.parametrize(
    ("dtype", "softcap", "scale"), [(torch.float32, 0.0, 1.0), (torch.bfloat16, 4.0, 0.7), (torch.float16, 0.0, 2.0)]
)
def test_over_a_grid_of_uniforms_the_entries_average_to_the_gradient(compiled_backend, dtype, softcap, scale):
    torch.manual_seed(0)
    size, count, samples = 16, 250, 16
    row = 2 * torch.randn(count)
    row[[0, 100, 249]], row[30:50] = 7, -math.inf
    scores, target = row.to(dtype).expand(size, count), torch.full((size,), 100)
    grid = (torch.arange(size) + 0.5) / size
    found, times = draw(
        compiled_backend, scores, target, grid, samples, exact_target=True, softcap=softcap, scale=scale
    )

    probs = exact_log_softmax(scores[0], softcap, scale).exp()
    slope = 1 - (scores[0].double() / softcap).tanh().square() if softcap else 1
    gradient = GAIN * (K * probs - A * (torch.arange(count) == 100)) * slope
    chances = (samples * probs).clamp(max=1)
    chances[100] = 1
    assert times.max() == 1
    assert (times.mean(0) - chances).abs().max() <= 1 / size  # a grid misjudges an interval by under one step
    assert not times[:, chances == 0].any()
    assert times[:, chances == 1].all()
    assert_near(found, times * (gradient / chances).nan_to_num(0), TOLERANCE[torch.float32])


@pytest.mark.parametrize("spread", [0.1, 4.0], ids=["flat", "confident"])
@pytest.mark.parametrize(("count", "samples"), [(4501, 1), (4096, 300), (20001, 64), (70001, 64)])
def test_long_rows_are_drawn_where_the_running_sum_passes_a_point(compiled_backend, spread, count, samples):
    torch.manual_seed(samples)
    scores, uniform = spread * torch.randn(3, count), torch.tensor([0, 0.3, 1 - 2**-24])
    scores[1, -1] = 5 * spread
    _, times = draw(compiled_backend, scores, torch.zeros(3, dtype=torch.int64), uniform, samples)
    chances = (samples * scores.double().softmax(1)).clamp(max=1)
    passed = chances.cumsum(1) - uniform[:, None]
    rounding = 2e-6 * samples  # of the softmax in float32
    assert (times.cumsum(1) >= (passed - rounding).ceil()).all()
    assert (times.cumsum(1) <= (passed + rounding).ceil()).all()
    assert times.max() <= 1
    assert times[chances == 1].all()


def test_a_draw_gives_the_same_bits_twice(compiled_backend):
    problem = torch.randn(2, 4501), torch.tensor([0, 9]), torch.rand(2), 64
    first, second = (draw(compiled_backend, *problem, exact_target=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_certain_class_is_drawn_although_its_blocks_sum_rounds_down(compiled_backend):
    scores = torch.full((1, 256), -math.inf)
    scores[0, [126, 127, 128]] = torch.tensor([math.log(0.9 * 2**-25), 0, -1])  # in float32, 1 plus that chance is 1
    _, times = draw(compiled_backend, scores, torch.tensor([0]), torch.tensor([0.0]), 2)
    assert times[0, 126:129].tolist() == [1, 1, 0]


def test_small_chances_are_not_lost_behind_large_ones(compiled_backend):
    count, samples = 4501, 64
    scores = torch.full((2, count), -14.0)  # in float32, 32 plus such a chance is 32
    scores[:, :32] = 0
    chance = samples * scores[0].double().softmax(0)[-1]
    uniform = (torch.tensor([1000, 4000]) * chance).float()
    _, times = draw(compiled_backend, scores, torch.tensor([0, 0]), uniform, samples)
    first, second = times[:, 32:].nonzero()[:, 1].tolist()
    assert second - first == pytest.approx(3000, abs=1)


def test_an_ignored_row_is_empty_and_a_broken_one_leaves_the_others_alone(compiled_backend):
    count = 300
    scores = torch.zeros(6, count)
    scores[1], scores[2, 200], scores[3], scores[4, 5] = math.nan, math.nan, -math.inf, math.inf
    target = torch.tensor([count, count, 0, 0, count + 1, 7])
    found, times = draw(compiled_backend, scores, target, torch.full((6,), 0.495), 3, exact_target=True)
    assert not times[:2].any()
    assert found[2:5].isnan().any(1).all()
    assert times[5].nonzero().flatten().tolist() == [7, 49, 149, 249]


def test_no_rows_draw_nothing(compiled_backend):
    found, _ = draw(compiled_backend, torch.zeros(0, 9), torch.zeros(0, dtype=torch.int64), torch.zeros(0), 4)
    assert found.shape == (0, 9)


def moved(backend, sample):
    return SampledGradient(**{name: backend.move(getattr(sample, name)) for name in SampledGradient.__slots__})


def products(backend, sample, count, weight, hidden):
    kernels, sample = load_backend(backend.name), moved(backend, sample)
    tables = [backend.move(hidden), sample.values.new_ones(len(hidden), 1)]
    of_rows = kernels.sample_product(sample, backend.move(weight))
    return [of_rows, *kernels.transposed_sample_products(sample, count, tables)]


def assert_products_match(backend, sample, count, width, dtype):
    weight, hidden = torch.randn(count, width).to(dtype), torch.randn(len(sample.classes), width).to(dtype)
    gradient = dense(sample.classes, sample.values, count)
    if sample.by_class is not None:
        gradient += torch.outer(sample.by_position, sample.by_class)
    expected = [gradient @ weight.double(), gradient.T @ hidden.double(), gradient.sum(0)[:, None]]
    if sample.is_ignored is not None:
        hidden[sample.is_ignored] = math.nan
    found = products(backend, sample, count, weight, hidden)
    assert [product.dtype for product in found] == [dtype, dtype, torch.float32]
    for product, exact in zip(found, expected, strict=True):
        roundings = 1 if backend.name == "triton" else 4  # plain torch also rounds the values and the outer product
        assert_near(product, exact, roundings * TOLERANCE[product.dtype])
    return found


def random_sample(bag_lengths, entries):
    """The last bag holds the empty places."""
    classes = torch.repeat_interleave(torch.tensor(bag_lengths)).int()
    classes = classes[torch.randperm(len(classes))].view(-1, entries)
    values = torch.randn(classes.shape).masked_fill(classes == len(bag_lengths) - 1, 0)
    return SampledGradient(classes=classes, values=values)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_products_match_float64_and_give_the_same_bits_twice(compiled_backend, dtype):
    def results():
        torch.manual_seed(0)
        sample = random_sample([3, 0, 11, 1, 0, 12], entries=9)
        sample.by_position, sample.by_class = torch.randn(3), torch.rand(5)
        return assert_products_match(compiled_backend, sample, 5, 260, dtype)

    assert all(map(torch.equal, results(), results()))


def test_the_hidden_state_of_an_ignored_row_may_hold_anything(compiled_backend):
    sample = random_sample([3, 2, 1], entries=2)
    sample.by_position, sample.by_class = torch.tensor([1.0, 0, 2]), torch.rand(2)
    sample.is_ignored = torch.tensor([False, True, False])
    sample.classes[1], sample.values[1] = 2, 0
    assert_products_match(compiled_backend, sample, 2, 3, torch.float32)


def test_long_bags_are_summed_whole_wherever_they_start_and_end(compiled_backend):
    torch.manual_seed(0)
    lengths = [128, 5, 123, 0, 127, 258, 100, 1200, 259]
    assert_products_match(compiled_backend, random_sample(lengths, entries=550), 8, 3, torch.float32)


def test_smoothing_over_many_rows_neither_overflows_nor_underflows_float16(compiled_backend):
    count = 700
    empty = torch.full((1, 1), count, dtype=torch.int32)
    by_position, by_class = torch.tensor([1e3]), torch.full((count,), 1e-8)
    sample = SampledGradient(classes=empty, values=torch.zeros(1, 1), by_position=by_position, by_class=by_class)
    weight = compiled_backend.move(torch.full((count, 2), 200.0, dtype=torch.float16))
    product = load_backend(compiled_backend.name).sample_product(moved(compiled_backend, sample), weight)
    assert_near(product, torch.full((1, 2), 1.4), 4 * TOLERANCE[torch.float16])
