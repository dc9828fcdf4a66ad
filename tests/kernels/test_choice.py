import dataclasses
from typing import get_args

import pytest
import torch

from xentw.kernels import choice, choose_backend, describe_backends, load_backend, trial


@pytest.mark.parametrize(
    ("device", "dtype", "expected"),
    [
        ("cpu", torch.bfloat16, "cpu"),
        ("cpu", torch.float64, "reference"),
        ("mps", torch.float32, "lean"),
        ("xla", torch.bfloat16, "lean"),
    ],
)
def test_auto(device, dtype, expected):
    assert choose_backend("auto", torch.device(device), dtype) == expected


@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_a_named_backend_that_cannot_serve_raises(name):
    with pytest.raises(ValueError, match=f"'{name}' cannot serve"):
        choose_backend(name, torch.device("mps"), torch.float32)


def test_descriptions():
    assert describe_backends()["cpu"].startswith("available")
    assert list(describe_backends()) == ["reference", "lean", "cpu", "triton"]


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_a_gpu_without_working_kernels_gets_the_lean_form_and_is_told_so(monkeypatch, fault):
    monkeypatch.setattr(
        choice, "_obstacle", lambda name, *_: "no Triton" if (name, fault) == ("triton", "missing") else None
    )
    monkeypatch.setattr(trial, "failure", lambda *_: "no Triton")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert choose_backend("auto", torch.device("cuda"), torch.bfloat16) == "lean"
    assert describe_backends()["triton"] == "unavailable: no Triton. The lean form will run on the GPU"


@pytest.mark.parametrize("family", get_args(trial.Family))
@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in (torch.float32, torch.float16))],
)
def test_sound_kernels_pass_their_trial_and_draw_no_random_numbers(compiled_backend, dtype, family):
    state = torch.get_rng_state()
    kernels, device = load_backend(compiled_backend.name), torch.device(compiled_backend.device)
    assert trial.failure(kernels, device, dtype, family) is None
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("failing", "needs", "expected"),
    [
        ("pairs", {"softmaxes": True}, "triton"),
        ("pairs", {"pairs": True}, "lean"),
        ("softmaxes", {"pairs": True}, "triton"),
        ("softmaxes", {"softmaxes": True}, "lean"),
    ],
)
def test_a_gpu_gives_up_its_kernels_only_for_calls_that_need_the_wrong_ones(monkeypatch, failing, needs, expected):
    monkeypatch.setattr(choice, "_obstacle", lambda *_: None)
    monkeypatch.setattr(trial, "failure", lambda backend, device, dtype, family: "wrong" if family == failing else None)
    assert choose_backend("auto", torch.device("cuda"), torch.bfloat16, **needs) == expected


def zeroed_if(condition):
    return lambda gradient, scores: gradient.zero_() if condition(scores) else gradient


def with_other_predictions(rows, _):
    return rows if rows.prediction is None else dataclasses.replace(rows, prediction=rows.prediction + 1)


@pytest.mark.parametrize(
    ("family", "name", "spoil"),
    [
        pytest.param("rows", "row_gradient", zeroed_if(lambda x: x.shape[1] % 8 == 0), id="wide loads"),
        pytest.param("rows", "row_gradient", zeroed_if(lambda x: x.stride(0) > x.shape[1]), id="padding"),
        pytest.param("rows", "row_gradient", zeroed_if(lambda x: x.stride(0) == 1), id="planes"),
        pytest.param("rows", "row_statistics", with_other_predictions, id="prediction"),
        pytest.param(
            "pairs", "pair_gradients", lambda both, _: dataclasses.replace(both, first=-both.first), id="pair"
        ),
        pytest.param("softmaxes", "softmax_statistics", lambda t, _: t.replace(entropy=-t.entropy), id="entropy"),
        pytest.param("softmaxes", "extended_gradient", zeroed_if(lambda x: True), id="extended gradient"),
        pytest.param("softmaxes", "draw", lambda drawn, _: drawn + 1, id="draw"),
    ],
)
def test_kernels_that_are_wrong_in_one_variant_fail_it(monkeypatch, family, name, spoil):
    backend = load_backend("cpu")
    kernel = getattr(backend, name)
    monkeypatch.setattr(trial, "_failures", {})
    monkeypatch.setattr(backend, name, lambda scores, *rest, **named: spoil(kernel(scores, *rest, **named), scores))
    with pytest.warns(RuntimeWarning, match="failed their check.*not (close|equal)"):
        assert trial.failure(backend, torch.device("cpu"), torch.float32, family)
