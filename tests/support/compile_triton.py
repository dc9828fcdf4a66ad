"""Compile every variant of the Triton kernels for real GPUs, which needs no GPU. Run it without TRITON_INTERPRET."""

import itertools
import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from xentw.kernels.cuda import launch_settings, tiles

ELEMENTS = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.float16: "*fp16"}


def compile_kernel(kernel, scores, capability, extras):
    """Specialise the arguments as a launch would: None and 1 are constants, and multiples of 16 are marked."""
    constants = launch_settings(scores) | {"NORMALIZE": extras != "log_probs"}
    warps = constants.pop("num_warps")
    names = ("positions", "group_stride", "position_stride", "class_stride")
    integers = dict(zip(names, (scores.shape[1], *scores.stride()), strict=True))
    if "out_stride" in kernel.arg_names:
        integers["out_stride"] = max(scores.stride()[1:])
    constants |= {name: 1 for name, value in integers.items() if value == 1}
    absent = {"smoothing": ["best"], "best": [], "log_probs": ["mass", "best"]}[extras]
    constants |= {name: None for name in absent if name in kernel.arg_names}
    types = {name: "i32" if value < 2**31 else "i64" for name, value in integers.items()}
    types |= dict.fromkeys(("scores", "out"), ELEMENTS[scores.dtype]) | {
        "target": "*i64",
        "best": "*i64",
        "scale": "fp32",
    }
    signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names}
    aligned = [
        i for i, (name, kind) in enumerate(signature.items()) if kind[0] == "*" or integers.get(name, 1) % 16 == 0
    ]
    source = ASTSource(kernel, signature, constants, {(index,): [["tt.divisibility", 16]] for index in aligned})
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": warps})


def main():
    shapes = [(1, 1, 19), (1, 64, 200), (1, 63, 1001), (1, 8191, 18728), (1, 20000, 131072)]
    layouts = [torch.empty(shape, device="meta") for shape in shapes] + [torch.empty(8, 19, 4096, device="meta").mT]
    variants = itertools.cycle(itertools.product(("smoothing", "best", "log_probs"), ELEMENTS))
    for capability, scores in itertools.product((80, 90), layouts):
        extras, dtype = next(variants)
        for kernel in (tiles.statistics, tiles.gradient):
            assert compile_kernel(kernel, scores.to(dtype), capability, extras).asm["cubin"]
            print(f"compiled {kernel.__name__} for sm_{capability}")

    # The usual case must move 16 bytes at a time, and its loop must not pass data between threads.
    usual = layouts[3].bfloat16()
    statistics, gradient = (compile_kernel(k, usual, 90, "smoothing").asm for k in (tiles.statistics, tiles.gradient))
    assert "ld.global.v4.b32" in statistics["ptx"]
    assert "st.global.v4.b32" in gradient["ptx"]
    loop = re.search(r"(\$L__BB\w+):(.*)bra\s+\1;", statistics["ptx"], re.DOTALL)[2]
    assert "ex2" in loop
    assert not re.search("bar.sync|shfl|shared", loop)


if __name__ == "__main__":
    main()
