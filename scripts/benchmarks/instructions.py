"""What the Triton kernels ask of a GPU, read from their compiled code. It needs no GPU, and measures no time.

For each kernel it prints the registers, the bytes spilled, and the instructions for each score that it reads. "Load" is
the busiest of a multiprocessor's issue slots, ALUs and special-function units, over what the memory's bandwidth leaves
time for: up to 1, the kernel should run as fast as memory allows. The exit status is 1 if a kernel spills, or has a
load of over 1.3, or 1.6 with a soft cap.
"""

import argparse
import dataclasses
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from xentw.kernels import cuda
from xentw.kernels.cuda import launching, shortcuts
from xentw.kernels.interface import GradOutput, Pair, PairFormula, RowFormula
from xentw.kernels.sample import SampledGradient, SoftmaxGradient, TeacherEntries

# A multiprocessor's clocks for each byte that memory delivers: of an A100 and of an H100 SXM, by their data sheets.
CLOCKS_A_BYTE = {80: 108 * 1.41e9 / 2.0e12, 90: 132 * 1.755e9 / 3.35e12}
ISSUE_LANES, ALU_LANES, SPECIAL_LANES = 128, 64, 16  # a clock and multiprocessor
ALU = "FMNMX FSEL FSETP FSET ISETP SEL PRMT LOP3 IADD3 SHF LEA PLOP3 IMNMX VIMNMX VIMNMX3 VIADDMNMX MOV P2R R2P IABS"
ALU = {*ALU.split(), "F2FP", "I2FP"}
SPECIAL = {"MUFU", "F2I", "I2F", "F2F", "FRND", "POPC", "FLO"}
MOST_LOAD, MOST_LOAD_WITH_A_CAP = 1.3, 1.6
ROWS, WIDTH, ENTRIES = 8192, 4096, 64


class Launch(NamedTuple):
    kernel: triton.JITFunction
    arguments: dict
    warps: int

    @property
    def name(self):
        return f"{self.kernel.fn.__module__.rpartition('.')[2]}.{self.kernel.fn.__name__}"


class Compiler:
    """As much of a driver as Triton needs to compile. The device's number is its compute capability."""

    def __init__(self, capability):
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda device=None: 0
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)


def compiled(launch, capability):
    triton.runtime.driver.set_active(Compiler(capability))
    options = {"num_warps": launch.warps, **launching.REGISTER_LIMIT}
    return launch.kernel.run(grid=(1,), warmup=True, **launch.arguments, **options)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches_of(objective, classes, dtype):
    """Those of one forward and backward pass over a buffer of the engine's."""
    scores = empty(ROWS, classes + -classes % 64, dtype=dtype)[:, :classes]
    if objective == "logits":
        scores = empty(ROWS, classes, dtype=dtype)
    if objective == "planes":
        scores = empty(2, 19, ROWS // 2, dtype=dtype).mT
    formula = RowFormula(
        class_weight=empty(classes),
        prior=empty(classes) if "prior" in objective else None,
        ignore_index=1,
        pad=1,
        confidence=0.9,
        share=0.1 / classes,
        scale=1.0,
        softcap=30.0 if "cap" in objective else 0.0,
        normalize=True,
        divides_by_mass=False,
        weighs_smoothing=True,
    )
    found = []

    def record(kernel, arguments, *, beside, programs, warps):
        found.append(Launch(kernel, dict(arguments), warps))

    with mock.patch.object(launching, "run", record):
        OBJECTIVES[objective](scores, empty(ROWS, dtype=torch.int64), formula)
    return found


def cross_entropy(scores, target, formula, *, predict=False, overwrite=True):
    rows = cuda.row_statistics(scores, target, None, formula, predict=predict)
    shortcuts.apply_row_terms(rows.table, formula.scale, focal_gamma=2, z_loss=1e-4)
    mean = cuda.mean(rows.table, rows.table, None)
    cuda.row_gradient(scores, rows, formula, GradOutput(values=empty(), factor=mean.reciprocal), overwrite=overwrite)


FORWARD_KL = PairFormula(scale=0.5, forward=4.0, reverse=0.0, own_share=0.5, alpha=0.5, symmetric=False)


def compared(**changes):
    def step(scores, target, formula):
        shares = dataclasses.replace(FORWARD_KL, second_softcap=formula.softcap, **changes)
        pair = Pair(first=scores, second=scores, formula=shares)
        rows = cuda.row_statistics(scores, target, None, formula, predict=False)
        second_rows = rows.table if shares.symmetric else None
        table = cuda.pair_statistics(pair, rows, second_rows, formula)
        cuda.pair_gradients(pair, rows, second_rows, table, formula, GradOutput(values=empty()), overwrite=True)

    return step


def saved_teacher(scores, target, formula):
    teacher = (scores, empty(ROWS, ENTRIES, dtype=torch.int64), empty(ROWS, ENTRIES))
    rows = cuda.row_statistics(scores, target, None, formula, predict=False)
    table, per_entry = shortcuts.top_k_statistics(*teacher, empty(ROWS), rows, formula, FORWARD_KL)
    upstream = GradOutput(values=empty())
    shortcuts.top_k_gradient(
        *teacher, rows, table, per_entry, formula, FORWARD_KL, upstream, first_class=0, overwrite=True
    )


def token_scores(scores, target, formula):
    for chosen in (target[:, None], empty(ROWS, ENTRIES, dtype=torch.int64)):
        rows, values, entropy = shortcuts.chosen_statistics(scores, chosen, formula, entropy=True)
        shortcuts.chosen_gradient(
            scores, chosen, rows, entropy, formula, values, ignore_index=1, first_class=0, overwrite=True
        )


def sampled(scores, target, formula):
    line, classes = empty(ROWS), scores.shape[1]
    sample = SampledGradient(
        classes=empty(ROWS, ENTRIES + 1, dtype=torch.int32),
        values=empty(ROWS, ENTRIES + 1),
        by_position=line,
        by_class=empty(classes),
    )
    gradient = SoftmaxGradient(maximum=line, log_sum=line, k=line, a=line, softcap=formula.softcap, scale=1.0, gain=1.0)
    cuda.draw_entries(scores, gradient, target, line, sample.classes, sample.values)
    named, numbers = empty(ROWS, ENTRIES + 1, dtype=torch.int64), sample.values
    teacher = TeacherEntries(classes=named, log_probs=numbers, gradient=numbers, loss=line, softcap=formula.softcap)
    cuda.take_entries(scores, teacher, sample.classes, sample.values)
    cuda.sample_product(sample, empty(classes, WIDTH, dtype=scores.dtype))
    cuda.transposed_sample_products(sample, classes, [empty(ROWS, WIDTH, dtype=scores.dtype)])


OBJECTIVES = {
    "loss": cross_entropy,
    "logits": lambda *given: cross_entropy(*given, overwrite=False),
    "planes": lambda *given: cross_entropy(*given, overwrite=False),
    "prior": cross_entropy,
    "cap": cross_entropy,
    "accuracy": lambda *given: cross_entropy(*given, predict=True),
    "accuracy, cap": lambda *given: cross_entropy(*given, predict=True),
    "teacher": compared(),
    "teacher, cap": compared(),
    "jsd": compared(mixture=0.5),
    "jsd, cap": compared(mixture=0.5),
    "rdrop": compared(symmetric=True),
    "rdrop, cap": compared(symmetric=True),
    "saved": saved_teacher,
    "saved, cap": saved_teacher,
    "token_scores": token_scores,
    "sample": sampled,
    "sample, cap": sampled,
}


def cuobjdump(binary, flag):
    tools = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [tools / "cuobjdump", flag, file.name]
        environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}  # It calls nvdisasm.
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def loops_and_whole(assembly):
    """The operations of each loop that reads memory, and those of the whole kernel."""
    lines = re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(?:@!?U?P\d+\s+)?(\S+)(.*?);", assembly)
    code = [(int(address, 16), name, operands) for address, name, operands in lines if name != "NOP"]
    loops = []
    for end, name, operands in code:
        if name.startswith("BRA") and (start := int(operands.rpartition("0x")[2], 16)) < end:
            loops.append(Counter(name for address, name, _ in code if start <= address <= end))
    return [loop for loop in loops if bytes_loaded(loop)], Counter(name for _, name, _ in code)


def bytes_loaded(operations, only=""):
    widths = {".128": 16, ".64": 8, "16": 2, "8": 1, "": 4}
    loads = {name: count for name, count in operations.items() if name.startswith("LDG") and only in name}
    return sum(count * next(widths[mark] for mark in widths if mark in name) for name, count in loads.items())


def hot_parts(launch, assembly):
    """For each part that streams through memory: its operations, and the scores and bytes that a thread moves in it."""
    arguments, threads = launch.arguments, 32 * launch.warps
    loops, whole = loops_and_whole(assembly)
    if launch.name.startswith(("drawing.draw", "bags")):  # These stream in their first loop of wide loads.
        itemsize = arguments["scores" if "scores" in arguments else "table"].itemsize
        loop = next((loop for loop in loops if bytes_loaded(loop, ".128")), whole)
        return [(loop, bytes_loaded(loop, ".128") / itemsize, itemsize)]
    if "VECTOR" not in arguments:  # It touches a few numbers of each row.
        return []
    scores = arguments["ROWS"] * arguments["BLOCK"] / threads
    read = sum(arguments[name].itemsize for name in ("scores", "second") if name in arguments)
    if "out" in arguments:
        return [(whole, scores, read + arguments["out"].itemsize * (1 + (arguments.get("second_table") is not None)))]
    # The assembler may have unrolled the walk along the classes, in part or wholly.
    block_bytes = scores * read + (arguments.get("prior") is not None) * 4 * arguments["BLOCK"] / threads
    parts = [(loop, scores * max(bytes_loaded(loop) // block_bytes, 1), read) for loop in loops if loop["MUFU.EX2"]]
    return parts or [(whole, scores * -(-arguments["CLASSES"] // arguments["BLOCK"]), read)]


def clocks_for(operations):
    """A multiprocessor's clocks for one thread's operations, by its busiest unit."""
    by_unit = [
        sum(count for name, count in operations.items() if name.partition(".")[0] in unit) / lanes
        for unit, lanes in ((ALU, ALU_LANES), (SPECIAL, SPECIAL_LANES))
    ]
    return max(operations.total() / ISSUE_LANES, *by_unit)


def report(objective, launch, capability):
    """Print a line of the table, and return whether the kernel keeps to the limits."""
    binary = compiled(launch, capability)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(binary, "-res-usage")).groups())
    work = [
        (clocks_for(operations) / (CLOCKS_A_BYTE[capability] * scores * moved), operations.total() / scores)
        for operations, scores, moved in hot_parts(launch, cuobjdump(binary, "-sass"))
    ]
    load, instructions = max(work, default=(0, 0))
    figures = f"{instructions:.1f} | {load:.2f}" if work else " | "
    print(f"| sm_{capability} | {objective} | {launch.name} | {registers} | {spilled} | {figures} |", flush=True)
    return not spilled and load <= (MOST_LOAD_WITH_A_CAP if "cap" in objective else MOST_LOAD)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sm", type=int, nargs="+", choices=CLOCKS_A_BYTE, default=list(CLOCKS_A_BYTE))
    parser.add_argument("--classes", type=int, default=128256)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--only", nargs="+", choices=OBJECTIVES, default=list(OBJECTIVES))
    options = parser.parse_args()
    print(f"Triton {triton.__version__}, {options.classes} classes in {options.dtype}\n")
    print("| GPU | objective | kernel | registers | spilled | instructions | load |\n|---|---|---|---|---|---|---|")
    are_within_limits = []
    for capability in options.sm:
        seen = set()
        for objective in options.only:
            for launch in launches_of(objective, options.classes, getattr(torch, options.dtype)):
                if (key := compiled(launch, capability).hash) not in seen:
                    seen.add(key)
                    are_within_limits.append(report(objective, launch, capability))
    return not all(are_within_limits)


if __name__ == "__main__":
    sys.exit(main())
