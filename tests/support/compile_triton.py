"""Compile the Triton kernels for real GPUs, which needs no GPU. Run it without TRITON_INTERPRET.

The real launch code runs on meta tensors, and Triton's own binder specialises the arguments.
"""

import itertools
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from xentw.kernels import cuda
from xentw.kernels.interface import Pair, Rule, Upstream


def launches(shape, dtype, variant):
    """Each launch of a forward and backward pass: the kernel, its arguments and its warps."""
    found = []
    cuda._run = lambda kernel, programs, *arguments, num_warps: found.append((kernel, arguments, num_warps))
    scores = torch.empty(shape, dtype=dtype, device="meta")
    scores = scores[None] if len(shape) == 2 else scores.mT
    target = torch.empty(scores.shape[:2].numel(), dtype=torch.int64, device="meta")
    each, weight = (torch.empty(length, device="meta") for length in (len(target), scores.shape[2]))
    most = variant == "everything"
    rule = Rule(weight, weight if most else None, 1, 1, 0.9, 0.1, 1.0, 30.0 * most, variant != "log_probs", most, True)
    measures = cuda.statistics(scores, target, each if most else None, rule, most or variant == "best")
    reciprocal = cuda.mean(measures, None)[1]
    cuda.gradient(scores, measures, rule, Upstream(each, reciprocal), False)
    if len(shape) == 2:
        pair = Pair(1.0, 0.5, 0.5, 1.0, 1.0, both=variant != "best")
        measures = measures._replace(second_table=measures.table if pair.both else None)
        measures = measures._replace(pair_table=cuda.pair_statistics(scores, scores, measures, rule, pair))
        cuda.pair_gradients(scores, scores, measures, rule, pair, Upstream(each, reciprocal), False)
    return found


def specialise(kernel, arguments, capability):
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return backend, *create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments)[:2]


def compile_kernel(kernel, arguments, warps, capability):
    backend, bound, specialisation = specialise(kernel, arguments, capability)
    options, signature, constants, marks = kernel._pack_args(
        backend, {"num_warps": warps, **cuda.REGISTER_LIMIT}, bound, specialisation, {}
    )
    return triton.compile(
        ASTSource(kernel, signature, constants, marks), target=backend.target, options=options.__dict__
    )


def registers_and_spill(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return [int(number) for number in re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()]


CASES = [
    ((8191, 18728), torch.bfloat16, "smoothing"),
    ((20000, 131072), torch.float16, "everything"),
    ((4096, 50257), torch.bfloat16, "best"),
    ((63, 1001), torch.float32, "smoothing"),
    ((64, 200), torch.float32, "log_probs"),
    ((32, 28), torch.bfloat16, "everything"),
    ((8, 19, 4096), torch.float16, "smoothing"),
]


def main():
    for case, capability in itertools.product(CASES, (80, 90)):
        for kernel, arguments, warps in launches(*case):
            name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"
            registers, spill = registers_and_spill(compile_kernel(kernel, arguments, warps, capability))
            print(f"compiled {name} for sm_{capability}, {case}: {registers} registers, {spill} bytes spilled")
            assert not spill

    # The usual case must move 16 bytes at a time, and its loop must not pass data between threads.
    statistics, _, gradient = (compile_kernel(*launch, 90).asm["ptx"] for launch in launches(*CASES[0])[:3])
    assert "ld.global.v4.b32" in statistics
    assert "st.global.v4.b32" in gradient
    assert gradient.count("ld.global") < 40
    loop = re.search(r"(\$L__BB\w+):(.*)bra\s+\1;", statistics, re.DOTALL)[2]
    assert "ex2" in loop
    assert not re.search("bar.sync|shfl|shared", loop)

    for shapes in ([(rows, 18728) for rows in (1, 7, 16, 4096, 200_000)], [(2, 19, size) for size in (7, 16, 4096)]):
        steps = [launches(shape, torch.bfloat16, "everything") for shape in shapes]
        keys = [[specialise(kernel, arguments, 90)[2] for kernel, arguments, _ in step] for step in steps]
        assert all(key == keys[0] for key in keys)
    print("a new row count compiles nothing")


if __name__ == "__main__":
    main()
