"""What the Triton backend asks of a GPU: launches, compilations, registers and instructions."""

from collections import defaultdict
from pathlib import Path
from typing import get_args

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

import xentw
from tests.support.backends import gradient_of
from tests.support.commands import run
from tests.support.counting import launches_of
from tests.support.oracle import assert_near
from xentw.engine import route
from xentw.engine.call import Comparison
from xentw.kernels import choose_backend, trial
from xentw.kernels.cuda import launching
from xentw.losses.modules import evaluate_terms

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ["--sm", "90", "--classes", "50257", "--only", "loss", "accuracy, cap", "jsd, cap", "saved", "sample"],
        ["--sm", "80", "--dtype", "float16", "--only", "planes", "prior", "rdrop", "token_scores"],
    ],
    ids=["hopper", "ampere"],
)
def test_the_kernels_compile_without_spilling_and_keep_up_with_memory(options):
    """The script fails otherwise."""
    script = ROOT / "scripts" / "benchmarks" / "instructions.py"
    output = run("python", script, *options, cwd=ROOT, env={"TRITON_INTERPRET": 0}).output
    assert "tiles.gradient" in output


def fused_steps(rows, classes, width, device="cpu"):
    """A forward and a backward pass for each objective."""
    target = torch.arange(rows, device=device) % classes
    options = {"weight": torch.ones(classes, device=device), "ignore_index": 1, "label_smoothing": 0.1}
    options |= {"reduction": "sum", "backend": "triton"}

    def head(dtype=torch.bfloat16, classes=classes):
        tensors = [
            torch.ones(count, width, dtype=dtype, device=device, requires_grad=True) for count in (rows, classes)
        ]
        return xentw.Projection(*tensors)

    def step(loss, *arguments, dtype=torch.bfloat16, **more):
        source = head(dtype)
        return lambda **plan: gradient_of(loss(source, *arguments, **more, **plan), source.hidden, source.weight)

    def scores(source, **plan):
        found = xentw.token_scores(source, target, entropy=True, backend="triton", **plan)
        return found.log_probs.sum() + found.entropy.sum()

    def taught(source, recompute=False):
        module.recompute = recompute
        comparison = Comparison(teacher_softcap=30.0, shared_classes=True)
        return evaluate_terms(module, source, target, second=narrow, comparison=comparison).loss

    module = xentw.CrossEntropyLoss(**options)
    live, narrow = head(), head(classes=classes - 10)
    saved = xentw.TopK(torch.arange(4, device=device).repeat(rows, 1), torch.full((rows, 4), -2.0, device=device))
    return {
        "bfloat16": step(xentw.cross_entropy, target, **options),
        "float16": step(xentw.cross_entropy, target, dtype=torch.float16, **options),
        "z-loss and focal": step(xentw.cross_entropy, target, z_loss=0.1, focal_gamma=2, **options),
        "live teacher": step(xentw.distillation_loss, live, target, **options),
        "Jensen-Shannon": step(xentw.distillation_loss, live, target, divergence="jsd", **options),
        "capped teacher of fewer classes": step(taught),
        "saved teacher": step(xentw.distillation_loss, saved, target, **options),
        "token_scores": step(scores),
        "sampled": step(xentw.cross_entropy, target, gradient_samples=4, **options),
        "sampled, saved": step(xentw.distillation_loss, saved, target, gradient_samples=4, **options),
    }


MOST_LAUNCHES = {  # The sample's are held beside its other tests.
    "bfloat16": 9,
    "float16": 12,
    "z-loss and focal": 12,
    "live teacher": 12,
    "Jensen-Shannon": 14,
    "capped teacher of fewer classes": 12,
    "saved teacher": 18,
    "token_scores": 17,
}
SYNCS = {"item", "_local_scalar_dense", "nonzero", "is_nonzero", "equal", "masked_select"}


@pytest.mark.parametrize("name", MOST_LAUNCHES)
def test_a_fused_step_takes_few_launches_and_never_waits_for_the_device(name):
    work = launches_of(fused_steps(12, 64, 8)[name])
    assert not SYNCS & {*work}
    assert work.count("kernel") >= 2
    assert len(work) <= MOST_LAUNCHES[name], work


def steps_from_logits():
    logits, other = (torch.randn(12, 64).bfloat16().requires_grad_() for _ in range(2))
    target = torch.arange(1, 13)
    options = {"weight": torch.rand(64), "ignore_index": 1, "label_smoothing": 0.1, "backend": "triton"}
    module = xentw.CrossEntropyLoss(reduction="sum", **options)
    return {
        "module": lambda: gradient_of(module.evaluate(logits, target, predict=True).loss, logits),
        "function": lambda: gradient_of(xentw.cross_entropy(logits, target, **options), logits),
        "weighted": lambda: gradient_of(xentw.cross_entropy(logits, target, convention="weighted", **options), logits),
        "distillation": lambda: gradient_of(xentw.distillation_loss(logits, other, target, **options), logits),
        "rdrop": lambda: gradient_of(xentw.rdrop_loss(logits, other, target, **options), logits, other),
    }


LAUNCHES = {"module": 4, "function": 4, "weighted": 5, "distillation": 5, "rdrop": 6}  # as the manual says


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_step_from_logits_takes_exactly_so_many_launches_and_never_waits_for_the_device(name):
    work = launches_of(steps_from_logits()[name])
    assert not SYNCS & {*work}
    assert len(work) == LAUNCHES[name], work


@pytest.mark.parametrize(
    ("name", "recompute"),
    [
        ("bfloat16", True),
        ("capped teacher of fewer classes", True),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in (*MOST_LAUNCHES, "sampled", "sampled, saved")),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in ("saved teacher", "token_scores")),
    ],
)
def test_rows_from_256_to_16384_compile_at_most_three_variants_of_a_kernel(monkeypatch, name, recompute):
    """The real plans run on meta tensors, and Triton's own binder says what each launch is specialised on."""
    compiler, binders, variants = make_backend(GPUTarget("cuda", 90, 32)), {}, defaultdict(set)

    def record(kernel, arguments, *, beside, programs, warps):
        if kernel not in binders:
            compiled = triton.JITFunction(kernel.fn, **kernel.kwargs)
            binders[kernel] = create_function_from_signature(compiled.signature, compiled.params, compiler)
        _, specialisation, _ = binders[kernel](**arguments)
        variants[kernel].add((str(specialisation), warps))

    monkeypatch.setattr(launching, "run", record)
    monkeypatch.setattr(route, "choose_backend", lambda *_, **__: "triton")
    for rows in (256, 1001, 2048, 3583, 7777, 16384):
        fused_steps(rows, 50257, 64, "meta")[name](recompute=recompute)
    assert len(variants) >= 2
    assert max(map(len, variants.values())) <= 3, {kernel.fn: len(found) for kernel, found in variants.items()}


@pytest.mark.gpu
def test_auto_takes_triton():
    assert choose_backend("auto", torch.device("cuda", 0), torch.bfloat16, families=get_args(trial.Family)) == "triton"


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
