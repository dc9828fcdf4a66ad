"""The check of the Triton kernels before their first use."""

from typing import get_args

import pytest
import torch

import xentw
from xentw.kernels import trial
from xentw.kernels.cuda import drawing, launching


@pytest.fixture
def triton_device(request, monkeypatch):
    monkeypatch.setattr(trial, "_failures", {})
    return torch.device("cuda" if request.config.getoption("--gpu") else "cpu")


@pytest.mark.parametrize("family", get_args(trial.Family))
@pytest.mark.parametrize(
    ("dtype", "classes"),
    [
        (torch.bfloat16, 30),
        pytest.param(torch.float16, 50257, marks=pytest.mark.slow),
        *(pytest.param(torch.float32, classes, marks=pytest.mark.gpu) for classes in (30, 200, 1000, 6632, 50257)),
        *(pytest.param(torch.bfloat16, classes, marks=pytest.mark.gpu) for classes in (200, 1000, 6632, 50257)),
        pytest.param(torch.float16, 32768, marks=pytest.mark.gpu),
    ],
)
def test_sound_kernels_pass_their_trial_and_draw_no_random_numbers(triton_device, dtype, classes, family):
    state = torch.get_rng_state()
    assert trial.failure(triton_device, dtype, classes, family) is None
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("classes", [2, 32, 33, 256, 257, 1024, 1025, 6632, 8193, 256000])
def test_the_trial_takes_the_tile_that_the_call_will(monkeypatch, triton_device, classes):
    tiles = []

    def record(kernel, arguments, *, warps, **_):
        tiles.append((arguments["ROWS"], arguments["BLOCK"], warps))
        raise RuntimeError("enough")

    monkeypatch.setattr(launching, "run", record)
    with pytest.warns(RuntimeWarning, match="enough"):
        trial.failure(triton_device, torch.bfloat16, classes, "rows")
    with pytest.raises(RuntimeError, match="enough"):
        xentw.cross_entropy(torch.zeros(1, classes).bfloat16(), torch.tensor([0]), backend="triton")
    of_trial, of_call = tiles
    assert of_trial == of_call


@pytest.mark.parametrize("classes", [6632, 16385, 32768, 32769, 256000])
def test_the_trial_draws_from_the_blocks_that_the_call_will(monkeypatch, triton_device, classes):
    blocks = []

    def record(kernel, arguments, *, warps, **_):
        if kernel is drawing.draw:
            blocks.append((arguments["BLOCK"], warps))
            raise RuntimeError("enough")

    monkeypatch.setattr(launching, "run", record)
    with pytest.warns(RuntimeWarning, match="enough"):
        trial.failure(triton_device, torch.bfloat16, classes, "sample")
    hidden, weight = torch.zeros(1, 1, device=triton_device), torch.zeros(classes, 1, device=triton_device)
    target = torch.tensor([0], device=triton_device)
    with pytest.raises(RuntimeError, match="enough"):
        xentw.linear_cross_entropy(hidden.requires_grad_(), weight, target, gradient_samples=4, backend="triton")
    of_trial, of_call = blocks
    assert of_trial == of_call


@pytest.mark.parametrize(
    ("family", "kernel", "output"),
    [
        ("rows", "tiles.gradient", "out"),
        ("rows", "tiles.statistics", "prediction"),
        ("rows", "tiles.row_terms", "table"),
        ("pairs", "tile_pairs.gradients", "out"),
        ("softmaxes", "softmaxes.statistics", "table"),
        ("entries", "entries.chosen_gradient", "scaled_table"),
        ("entries", "entries.compare_with_top_k", "per_entry"),
        ("sample", "drawing.draw", "values"),
    ],
)
def test_a_kernel_that_is_wrong_fails_the_trial(monkeypatch, triton_device, family, kernel, output):
    def spoiling(launched, arguments, run=launching.run, **how):
        run(launched, arguments, **how)
        if f"{launched.fn.__module__}.{launched.fn.__name__}".endswith(kernel) and arguments[output] is not None:
            arguments[output].mul_(2)

    monkeypatch.setattr(launching, "run", spoiling)
    with pytest.warns(RuntimeWarning, match="lean form.*failed their check.*not (close|equal)"):
        assert trial.failure(triton_device, torch.float32, 30, family)


@pytest.mark.parametrize("adds", [True, False])
def test_matmuls_into_float32_are_used_only_if_they_are_right(monkeypatch, recwarn, adds):
    """A CPU has none, so float32 matmuls stand for them."""

    def mm(left, right, *, out_dtype, out):
        out.copy_(left.to(out_dtype) @ right.to(out_dtype))

    def addmm(summand, left, right, *, out_dtype, out):
        out.copy_(summand * adds + left.to(out_dtype) @ right.to(out_dtype))

    monkeypatch.setattr(trial, "_failures", {})
    monkeypatch.setattr(torch, "mm", mm)
    monkeypatch.setattr(torch, "addmm", addmm)
    assert trial.can_widen(torch.device("cpu"), torch.bfloat16) == adds
    assert any("slower matmuls" in str(warning.message) for warning in recwarn) != adds
