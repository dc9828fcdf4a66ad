import pytest
import torch

from xentw.kernels import choose_backend, describe_backends, load_backend, trial


@pytest.mark.parametrize(
    ("device", "dtype", "expected"),
    [("cpu", torch.bfloat16, "cpu"), ("cpu", torch.float64, "reference"), ("mps", torch.float32, "reference")],
)
def test_auto(device, dtype, expected):
    assert choose_backend("auto", torch.device(device), dtype) == expected


@pytest.mark.parametrize("name", ["cpu", "triton"])
def test_a_named_backend_that_cannot_serve_raises(name):
    with pytest.raises(ValueError, match=f"'{name}' cannot serve"):
        choose_backend(name, torch.device("meta"), torch.float32)


def test_descriptions():
    assert describe_backends()["cpu"] == "available"
    assert list(describe_backends()) == ["reference", "cpu", "triton"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_sound_kernels_pass_their_trial_and_draw_no_random_numbers(compiled_backend, dtype):
    state = torch.get_rng_state()
    assert trial.passes_trial(compiled_backend.name, torch.device(compiled_backend.device), dtype)
    assert torch.equal(state, torch.get_rng_state())


def test_kernels_with_a_wrong_gradient_fail_it(compiled_backend, monkeypatch):
    monkeypatch.setattr(trial, "_verdicts", {})
    monkeypatch.setattr(load_backend(compiled_backend.name), "gradient", lambda *arguments: arguments[-1].zero_())
    with pytest.warns(RuntimeWarning, match="failed their check"):
        assert not trial.passes_trial(compiled_backend.name, torch.device(compiled_backend.device), torch.float32)
