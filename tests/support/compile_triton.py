"""Compile the Triton kernels for real GPUs, which needs no GPU. Run it without TRITON_INTERPRET.

The real launch code runs on meta tensors, and Triton's own binder specialises the arguments.
"""

import itertools
import re
import subprocess
import tempfile
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from tests.support.kernels import formula_with, padded
from xentw.kernels import cuda
from xentw.kernels.cuda import launching
from xentw.kernels.interface import GradOutput, Pair, PairFormula
from xentw.kernels.tables import ExtraGradientTable


@dataclass(frozen=True)
class Case:
    shape: tuple  # rows x classes, or images x classes x pixels
    dtype: torch.dtype
    options: str  # "smoothing", "everything", "prediction" or "log_probs"
    is_padded: bool = False  # as the engine's own buffers are, which the gradient overwrites


@dataclass(frozen=True)
class Launch:
    kernel: triton.JITFunction
    arguments: dict
    warps: int

    def bind(self, capability):
        backend = make_backend(GPUTarget("cuda", capability, 32))
        binder = create_function_from_signature(self.kernel.signature, self.kernel.params, backend)
        bound, specialisation, _ = binder(**self.arguments)
        return backend, bound, specialisation

    def compile(self, capability):
        backend, bound, specialisation = self.bind(capability)
        wanted = {"num_warps": self.warps, **launching.REGISTER_LIMIT}
        options, signature, constants, marks = self.kernel._pack_args(backend, wanted, bound, specialisation, {})
        source = ASTSource(self.kernel, signature, constants, marks)
        return triton.compile(source, target=backend.target, options=options.__dict__)


def launches(case):
    """The launch of each function of the backend, by its name."""
    found = {}

    def call(name, *arguments, **options):
        def record(kernel, arguments, *, beside, programs, warps):
            found[name] = Launch(kernel, arguments, warps)

        launching.run = record
        return getattr(cuda, name)(*arguments, **options)

    is_planar = len(case.shape) == 3
    scores = torch.empty(case.shape, dtype=case.dtype, device="meta")
    scores = scores.mT if is_planar else scores
    scores = padded(scores) if case.is_padded else scores
    target = torch.empty(scores.shape[:-1], dtype=torch.int64, device="meta").flatten()
    of_positions, of_classes = torch.empty(len(target), device="meta"), torch.empty(scores.shape[-1], device="meta")
    everything, overwrite = case.options == "everything", case.is_padded
    formula = formula_with(class_weight=of_classes, pad=1, share=0.1, normalize=case.options != "log_probs")
    if everything:
        formula.prior, formula.softcap, formula.divides_by_mass = of_classes, 30.0, True

    predict = everything or case.options == "prediction"
    rows = call("row_statistics", scores, target, of_positions if everything else None, formula, predict=predict)
    grad_output = GradOutput(values=of_positions, factor=call("mean", rows.table, rows.table, None).reciprocal)
    call("row_gradient", scores, rows, formula, grad_output, overwrite=overwrite)
    if is_planar:
        return found

    symmetric = case.options != "prediction"
    shares = PairFormula(scale=1.0, forward=0.5, reverse=0.5, own_share=1.0, alpha=1.0, symmetric=symmetric)
    pair, second_rows = Pair(first=scores, second=scores, formula=shares), rows.table if symmetric else None
    table = call("pair_statistics", pair, rows, second_rows, formula)
    call("pair_gradients", pair, rows, second_rows, table, formula, grad_output, overwrite=overwrite)
    if case.is_padded:
        call("shard_statistics", scores, target, formula, predict=predict)
        call("shard_pair_statistics", pair, target, formula)

    softmax = call("softmax_statistics", scores, target, softcap=formula.softcap, scale=1.0)
    extra = ExtraGradientTable(torch.empty(ExtraGradientTable.height, len(target), device="meta"))
    call("extended_gradient", scores, rows, formula, extra, extra_scale=1.0, overwrite=overwrite)
    call("draw", scores, softmax, target, of_positions, softcap=formula.softcap, scale=1.0, count=64)
    return found


def registers_and_spill(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return [int(number) for number in re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()]


USUAL = Case((8191, 18728), torch.bfloat16, "smoothing")
ODD = Case((4096, 50257), torch.bfloat16, "smoothing", is_padded=True)
CASES = [
    USUAL,
    ODD,
    Case((20000, 131072), torch.float16, "everything"),
    Case((4096, 50257), torch.bfloat16, "prediction"),
    Case((4096, 50257), torch.float16, "everything", is_padded=True),
    Case((63, 1001), torch.float32, "smoothing"),
    Case((64, 200), torch.float32, "log_probs"),
    Case((32, 28), torch.bfloat16, "everything"),
    Case((8, 19, 4096), torch.float16, "smoothing"),
]


def check_moves_16_bytes_at_a_time(name, ptx, rows):
    assert "ld.global.v4.b32" in ptx
    reads_the_targets_score = name in ("row_statistics", "shard_statistics")
    assert ptx.count("ld.global.b16") <= (rows if reads_the_targets_score else 0)
    assert "st.global.b16" not in ptx
    if "gradient" in name:
        assert "st.global.v4.b32" in ptx
        assert ptx.count("ld.global") < 40


def check_loop_passes_nothing_between_threads(ptx):
    loop = re.search(r"(\$L__BB\w+):(?P<body>.*)bra\s+\1;", ptx, re.DOTALL)["body"]
    assert "ex2" in loop
    assert not re.search("bar.sync|shfl|shared", loop)


def specialisations(shape):
    found = launches(Case(shape, torch.bfloat16, "everything"))
    return {name: launch.bind(90)[-1] for name, launch in found.items()}


def main():
    for case, capability in itertools.product(CASES, (80, 90)):
        for name, launch in launches(case).items():
            compiled = launch.compile(capability)
            registers, spill = registers_and_spill(compiled)
            print(f"compiled {name} for sm_{capability}, {case}: {registers} registers, {spill} bytes spilled")
            assert not spill
            if case in (USUAL, ODD) and name != "mean":
                check_moves_16_bytes_at_a_time(name, compiled.asm["ptx"], launch.arguments["ROWS"])
                if "statistics" in name:
                    check_loop_passes_nothing_between_threads(compiled.asm["ptx"])

    for shapes in ([(rows, 18728) for rows in (1, 7, 16, 4096, 200_000)], [(2, 19, size) for size in (7, 16, 4096)]):
        first, *others = map(specialisations, shapes)
        assert all(other == first for other in others)
    print("a new row count compiles nothing")


if __name__ == "__main__":
    main()
