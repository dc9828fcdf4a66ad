import pytest
import torch

from xentw.kernels import choice, choose_backend, describe_backends, trial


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


@pytest.mark.parametrize(
    ("failing", "families", "expected"),
    [("pairs", ["softmaxes"], "triton"), ("pairs", ["softmaxes", "pairs"], "lean"), ("rows", [], "lean")],
)
def test_a_gpu_gives_up_its_kernels_only_for_calls_that_need_the_wrong_ones(monkeypatch, failing, families, expected):
    monkeypatch.setattr(choice, "_obstacle", lambda *_: None)
    monkeypatch.setattr(trial, "failure", lambda device, dtype, classes, family: "wrong" if family == failing else None)
    assert choose_backend("auto", torch.device("cuda"), torch.bfloat16, families=families) == expected
