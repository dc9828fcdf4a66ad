"""What the interpreter cannot show about the Triton kernels."""

from pathlib import Path

import pytest
import torch

import xentw
from tests.support.backends import gradient_of
from tests.support.commands import run
from tests.support.counting import launches_of
from tests.support.oracle import assert_near
from xentw.kernels import choose_backend
from xentw.kernels.interface import Backend


@pytest.mark.slow
def test_every_kernel_compiles_for_ampere_and_hopper_without_spilling():
    root = Path(__file__).parents[2]
    output = run("python", "-m", "tests.support.compile_triton", cwd=root, env={"TRITON_INTERPRET": 0}).output
    for kernel in (name for name in vars(Backend) if not name.startswith("_")):
        assert f"{kernel} for sm_80" in output
        assert f"{kernel} for sm_90" in output
    assert "a new row count compiles nothing" in output


def steps():
    logits, other, hidden, head = (
        torch.randn(shape).bfloat16().requires_grad_() for shape in ((12, 64), (12, 64), (12, 8), (64, 8))
    )
    target = torch.arange(1, 13)
    options = {"weight": torch.rand(64), "ignore_index": 1, "label_smoothing": 0.1, "backend": "triton"}
    module = xentw.CrossEntropyLoss(reduction="sum", **options)
    return {
        "module": lambda: gradient_of(module.evaluate(logits, target, predict=True).loss, logits),
        "function": lambda: gradient_of(xentw.cross_entropy(logits, target, **options), logits),
        "weighted": lambda: gradient_of(xentw.cross_entropy(logits, target, convention="weighted", **options), logits),
        "fused": lambda: gradient_of(xentw.linear_cross_entropy(hidden, head, target, **options), hidden, head),
        "distillation": lambda: gradient_of(xentw.distillation_loss(logits, other, target, **options), logits),
        "rdrop": lambda: gradient_of(xentw.rdrop_loss(logits, other, target, **options), logits, other),
    }


LAUNCHES = {"module": 4, "function": 4, "weighted": 5, "fused": 9, "distillation": 5, "rdrop": 6}  # as the manual says


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_triton_step_takes_exactly_so_many_launches_and_never_waits_for_the_device(name):
    work = launches_of(steps()[name])
    assert not {"item", "_local_scalar_dense", "nonzero", "is_nonzero"} & {*work}
    assert len(work) == LAUNCHES[name], work


@pytest.mark.gpu
def test_auto_takes_triton():
    assert choose_backend("auto", torch.device("cuda", 0), torch.bfloat16, pairs=True, softmaxes=True) == "triton"


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16400, 131072), (1, 33, 2**26)])
def test_more_than_two_to_the_31_logits(shape):
    free_bytes, _ = torch.cuda.mem_get_info()
    if free_bytes < 32 * 2**30:  # both shapes may run at once, in two processes
        pytest.skip("this GPU has too little free memory")
    x = torch.randn(shape, dtype=torch.bfloat16, device="cuda").requires_grad_()
    target = torch.randint(shape[1], shape[:1] + shape[2:], device="cuda")
    options = {"dim": 1, "label_smoothing": 0.1, "reduction": "none"}
    losses = xentw.cross_entropy(x, target, backend="triton", **options)
    gradient = gradient_of(losses.sum(), x)
    axis = 0 if len(shape) == 2 else -1
    tail = x.detach().narrow(axis, -4, 4).double().requires_grad_()
    expected = xentw.cross_entropy(tail, target.narrow(axis, -4, 4), **options)
    assert_near(losses.narrow(axis, -4, 4), expected.cpu())
    assert_near(gradient.narrow(axis, -4, 4), gradient_of(expected.sum(), tail).cpu())


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_can_be_captured_in_a_cuda_graph(fused):
    x, matrix = torch.randn(64, 512, device="cuda", requires_grad=True), torch.randn(512, 512, device="cuda")
    target = torch.randint(512, (64,), device="cuda")
    options = {"weight": torch.rand(512, device="cuda"), "ignore_index": 1, "label_smoothing": 0.1}

    def step():
        if fused:
            return gradient_of(xentw.linear_cross_entropy(x, matrix, target, **options), x)
        return gradient_of(xentw.cross_entropy(x, target, **options), x)

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    target[:9] = 1
    graph.replay()
    torch.testing.assert_close(captured, step())
