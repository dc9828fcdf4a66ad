"""Each backend's kernels for rows against the rules of the interface, with float64 as the oracle."""

import inspect
import math
from types import SimpleNamespace

import pytest
import torch

from tests.support.kernel_inputs import DTYPES, IGNORED, formula_with, padded
from tests.support.oracle import assert_near
from xentw.kernels import arithmetic, load_backend
from xentw.kernels.interface import Backend, GradOutput, Pair, PairFormula, RowStatistics, gradient_strides
from xentw.kernels.tables import PairTable, RowTable, ShardPairTable, ShardTable

GUARD = 32


@pytest.fixture(params=["rows", "planes"])
def kernels_on(request, compiled_backend, monkeypatch):
    """The statistics and the gradient of `nll + sum(mass * -lp)`, which is written between two guard bands."""
    kernels, device = load_backend(compiled_backend.name), compiled_backend.device
    writes_through_pointers = compiled_backend.name != "lean"
    guarded = []

    def between_guards(scores, planar):
        guarded.append(scores.new_full((scores.numel() + 2 * GUARD,), 7))
        return guarded[-1].as_strided(scores.shape, gradient_strides(scores.shape, planar), GUARD)

    if writes_through_pointers:
        monkeypatch.setattr(kernels, "empty_gradient", between_guards)

    def on_device(tensor):
        return None if tensor is None else tensor.to(device)

    def call(scores, target, mass=None, *, normalize=True, as_shard=False, class_weight=None, position_weight=None):
        scores, target, position_weight = on_device(scores[None]), on_device(target), on_device(position_weight)
        scores = scores.mT.contiguous().mT if request.param == "planes" else scores
        formula = formula_with(
            prior=on_device(mass),
            share=float(mass is not None),
            normalize=normalize,
            class_weight=on_device(class_weight),
        )
        if as_shard:
            shard = kernels.shard_statistics(scores, target, formula, predict=True)
            table = arithmetic.finish(shard.table, shard.checked_target, position_weight, scores.shape[-1], formula)
            rows = RowStatistics(table=table, checked_target=shard.checked_target, prediction=shard.prediction)
        else:
            rows = kernels.row_statistics(scores, target, position_weight, formula, predict=True)
        gradient = kernels.row_gradient(scores, rows, formula, GradOutput(), overwrite=False)
        if writes_through_pointers:
            band = guarded.pop()
            assert gradient.data_ptr() == band[GUARD:].data_ptr()
            assert (band[:GUARD] == 7).all()
            assert (band[-GUARD:] == 7).all()
        table = RowTable(rows.table.buffer.cpu())
        return SimpleNamespace(
            loss=table.loss,
            nll=table.nll,
            logsumexp=table.maximum + table.log_sum,
            prediction=rows.prediction.cpu(),
            gradient=gradient[0].cpu(),
        )

    is_slow = (request.param, compiled_backend.name, device) == ("planes", "triton", "cpu")
    call.long_row = 44 if is_slow else 9000  # several blocks
    return call


def assert_matches_float64(kernels_on, scores, target, mass, **options):
    found = kernels_on(scores, target, mass, **options)
    exact, kept = scores.double().requires_grad_(), target != IGNORED
    nlls = -exact.log_softmax(1)
    nll = nlls[range(len(target)), target.clamp(min=0)].where(kept, 0)
    loss = nll + (nlls.where(mass != 0, 0) * mass).sum(1) * kept
    assert_near(found.loss, loss, floor=1)
    assert_near(found.nll, nll, floor=1)
    assert_near(found.logsumexp, exact.logsumexp(1) * kept, floor=1)
    assert torch.equal(found.prediction, exact.argmax(1) * kept)
    assert_near(found.gradient, torch.autograd.grad(loss.sum(), exact)[0], floor=1)


def assert_only_these_are_nan(found, broken):
    assert found.loss.isnan().tolist() == broken
    assert found.gradient.isnan().all(1).tolist() == broken
    assert found.gradient.isnan().any(1).tolist() == broken


def test_a_backend_has_every_kernel_with_the_interfaces_parameters(compiled_backend):
    kernels = load_backend(compiled_backend.name)
    names = [name for name in vars(Backend) if not name.startswith("_")]
    assert "row_gradient" in names
    for name in names:
        _, *expected = inspect.signature(getattr(Backend, name)).parameters
        assert list(inspect.signature(getattr(kernels, name)).parameters) == expected, name


def test_the_lines_that_kernels_take_for_the_same_are_so():
    assert ShardTable.height == RowTable.height
    assert ShardPairTable.height == PairTable.height
    for name in ("maximum", "log_sum"):
        assert ShardTable.line_numbers[name] == RowTable.line_numbers[name]
    for name, number in ShardPairTable.line_numbers.items():
        assert number == PairTable.line_numbers[name.replace("_gap", "_kl")]


def test_a_shards_table_finishes_into_the_whole(kernels_on):
    torch.manual_seed(0)
    target = torch.tensor([39, IGNORED, 0])
    assert_matches_float64(kernels_on, torch.randn(3, 40), target, torch.rand(40), as_shard=True)


@pytest.mark.parametrize("masked", [-math.inf, -1e30])
def test_whole_blocks_may_be_masked(kernels_on, masked):
    torch.manual_seed(0)
    classes = kernels_on.long_row
    scores, mass = torch.randn(3, classes) + torch.linspace(0, 9, classes), torch.rand(classes) / classes
    for part in (slice(0, classes // 2), slice(-classes // 4, -3)):
        scores[:, part], mass[part] = masked, 0
    assert_matches_float64(kernels_on, scores, torch.tensor([classes - 1, classes // 2, IGNORED]), mass)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_prediction_is_the_first_of_equals(kernels_on, dtype):
    classes = kernels_on.long_row
    scores = torch.zeros(4, classes, dtype=dtype)
    scores[1, [classes // 2 + 1, classes // 2 + 18, classes - 1]] = 1
    scores[2, -1] = scores[3, 37] = 2
    assert_matches_float64(kernels_on, scores, torch.arange(4), torch.full((classes,), 1 / classes))


@pytest.mark.parametrize("normalize", [True, False])
def test_targets_out_of_range_give_nan_and_touch_nothing_else(kernels_on, normalize):
    target = torch.tensor([2, -1, 5, 2**32 + 1, -(2**62), IGNORED, 4])
    found = kernels_on(-torch.rand(7, 5), target, torch.ones(5), normalize=normalize)
    broken = [False, True, True, True, True, False, False]
    assert_only_these_are_nan(found, broken)
    assert found.nll.isnan().tolist() == broken
    assert not found.gradient[5].any()


@pytest.mark.parametrize("as_shard", [False, True])
@pytest.mark.parametrize("normalize", [True, False])
def test_a_negative_weight_gives_nan_at_kept_positions_only(kernels_on, normalize, as_shard):
    found = kernels_on(
        -torch.rand(7, 3),
        torch.tensor([0, 0, 1, 1, 1, IGNORED, 2]),
        class_weight=torch.tensor([1.0, -2, 0]),
        position_weight=torch.tensor([1.0, -3, 1, -1, 0, -3, -0.0]),
        normalize=normalize,
        as_shard=as_shard,
    )
    assert_only_these_are_nan(found, [False, True, True, True, True, False, False])
    assert not found.gradient[5:].any()


@pytest.mark.parametrize("where", [0, 0.5, 1])
def test_a_nan_in_any_block_shows(kernels_on, where):
    scores = torch.randn(2, kernels_on.long_row).bfloat16()
    scores[0, int(where * (kernels_on.long_row - 1))] = math.nan
    assert_only_these_are_nan(kernels_on(scores, torch.tensor([1, 1])), [True, False])


def test_small_probabilities_keep_their_relative_precision(kernels_on):
    scores = torch.linspace(0, -80, 200).expand(2, -1).contiguous()
    gradient = kernels_on(scores, torch.tensor([0, 0])).gradient
    # The exponent itself is rounded to float32: up to 80 * 2 ** -24, twice.
    torch.testing.assert_close(gradient[:, 1:].double(), scores.double().softmax(1)[:, 1:], rtol=1e-5, atol=0)


@pytest.mark.parametrize("classes", [1027, 1029])  # which end in the first and in the second half of a vector
def test_padded_rows_give_what_dense_ones_do(compiled_backend, classes):
    torch.manual_seed(0)
    kernels, device = load_backend(compiled_backend.name), compiled_backend.device
    first, second = torch.randn(2, 3, classes, device=device).bfloat16()
    target = torch.tensor([classes - 1, IGNORED, 0], device=device)
    prior = torch.cat([torch.rand(classes), torch.full((8,), math.nan)]).to(device)[:classes]
    formula = formula_with(prior=prior, share=1 / classes)
    shares = PairFormula(scale=1.0, forward=0.5, reverse=0.5, own_share=1.0, alpha=1.0, symmetric=True)

    def results(stored, overwrite):
        pair = Pair(first=stored(first), second=stored(second), formula=shares)
        rows = kernels.row_statistics(pair.first, target, None, formula, predict=False)
        second_rows = kernels.row_statistics(pair.second, target, None, formula, predict=False).table
        table = kernels.pair_statistics(pair, rows, second_rows, formula)
        both = kernels.pair_gradients(pair, rows, second_rows, table, formula, GradOutput(), overwrite=overwrite)
        alone = kernels.row_gradient(stored(first), rows, formula, GradOutput(), overwrite=overwrite)
        return rows.table.loss, table.loss, *both, alone

    torch.testing.assert_close(results(padded, overwrite=True), results(torch.clone, overwrite=False))


def test_the_gradient_of_a_slice_leaves_its_neighbours_alone(compiled_backend):
    kernels, device = load_backend(compiled_backend.name), compiled_backend.device
    wide = torch.linspace(-3, 3, 3 * 40, device=device).view(3, 40).bfloat16()
    before, scores = wide.clone(), wide[:, :37]
    target = torch.tensor([36, 1, 0], device=device)
    rows = kernels.row_statistics(scores, target, None, formula_with(), predict=False)
    gradient = kernels.row_gradient(scores, rows, formula_with(), GradOutput(), overwrite=False)
    assert torch.equal(wide, before)
    expected = scores.double().softmax(1) - torch.nn.functional.one_hot(target, 37)
    assert_near(gradient, expected.cpu())
