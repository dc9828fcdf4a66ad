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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_sound_kernels_pass_their_trial_and_draw_no_random_numbers(compiled_backend, dtype):
    state = torch.get_rng_state()
    assert (
        trial.failure(load_backend(compiled_backend.name), torch.device(compiled_backend.device), dtype, True) is None
    )
    assert torch.equal(state, torch.get_rng_state())


FAULTS = {
    "wide loads": ("gradient", lambda result, scores: result.zero_() if scores.shape[2] % 8 == 0 else result),
    "planes": ("gradient", lambda result, scores: result.zero_() if scores.stride(1) == 1 else result),
    "arg-max": (
        "statistics",
        lambda result, _: result if result.best is None else result._replace(best=result.best + 1),
    ),
    "pairs": ("pair_gradients", lambda result, _: [-gradient for gradient in result]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_kernels_that_are_wrong_in_one_variant_fail_it(monkeypatch, fault):
    backend, (name, spoil) = load_backend("cpu"), FAULTS[fault]
    kernel = getattr(backend, name)
    monkeypatch.setattr(trial, "_failures", {})
    monkeypatch.setattr(backend, name, lambda *arguments: spoil(kernel(*arguments), arguments[0]))
    with pytest.warns(RuntimeWarning, match="failed their check"):
        assert trial.failure(backend, torch.device("cpu"), torch.float32, True)
