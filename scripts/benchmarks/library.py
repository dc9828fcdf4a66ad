"""Time forward plus backward beside the peers, in one run. Needs no install: torch, and Numba or Triton.

    python scripts/benchmarks/library.py [CASE ...] [--device cuda] [--shape 4096x32768] [--output FILE.json]

Every case has smoothing 0.1 and 10% padding. Every peer that takes class weights gets them; stock fairseq has none.
All get huge pages, unless THP_MEM_ALLOC_ENABLE=0 is set.
"""

import argparse
import sys
from pathlib import Path

from results import save, use_huge_pages

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

SHAPES = {
    "cpu": {
        "loss": ["4096x32768"],
        "sizes": ["32x28", "1024x28", "32x1000", "256x1000", "512x4000", "1024x8192", "32x131072", "4096x32768"],
        "images": ["8x19x256x512"],
        "fused": ["4096x32768x512"],
        "distillation": ["4096x32768x512"],
        "rdrop": ["4096x32768x512"],
    },
    "cuda": {
        "loss": ["4096x8192", "8192x32768", "8192x131072"],
        "sizes": ["32x28", "256x1000", "1024x8192", "8192x32768"],
        "images": ["8x19x256x512"],
        "fused": ["8192x32768x512", "8192x32768x1024", "8192x131072x1024"],
        "distillation": ["8192x32768x1024"],
        "rdrop": ["8192x32768x1024"],
    },
}
WARM_UP_SIZE = 256


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(SHAPES['cpu'])}; by default all")
    parser.add_argument("--device", choices=list(SHAPES), default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="float32; bfloat16 on CUDA")
    parser.add_argument("--shape", action="append", help="such as 4096x32768, in place of the usual shapes")
    parser.add_argument("--only", action="append", help="time only the rows whose name holds this")
    parser.add_argument("--skip", action="append", default=[], help="leave out the rows whose name holds this")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--brief", action="store_true", help="give one round to a peer that takes over a second")
    parser.add_argument("--output", type=Path, help="a JSON file to keep the tables in")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(SHAPES["cpu"]):
        parser.error(f"unknown case {unknown.pop()}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    use_huge_pages()
    import cases
    import torch
    from measuring import Step, measure

    device = torch.device(arguments.device)
    dtype = arguments.dtype or ("bfloat16" if device.type == "cuda" else "float32")
    facts = (
        {"hardware": torch.cuda.get_device_name()} if device.type == "cuda" else {"threads": torch.get_num_threads()}
    )

    def build(case: str, shape: tuple[int, ...]) -> dict[str, Step]:
        torch.manual_seed(0)
        return {
            name: step
            for name, step in getattr(cases, case)(shape, getattr(torch, dtype), device).items()
            if any(word in name for word in arguments.only or [""]) and not any(word in name for word in arguments.skip)
        }

    def warm_up(case: str, shape: tuple[int, ...]) -> list[str]:
        """On a CPU only `torch.compile` compiles for a shape, so a small call readies the others."""
        steps = build(case, tuple(min(size, WARM_UP_SIZE) for size in shape)) if device.type == "cpu" else {}
        steps.pop(cases.COMPILE, None)
        for step in steps.values():
            step()
        return list(steps)

    for case in arguments.cases or SHAPES[device.type]:
        for size in arguments.shape or SHAPES[device.type][case]:
            shape = tuple(map(int, size.split("x")))
            ready, steps = warm_up(case, shape), build(case, shape)
            once = [name for name in steps if arguments.brief and name != "xentw" and not name.startswith("limit")]
            if rows := measure(steps, device, arguments.rounds, ready, once):
                save(arguments.output, f"{case} {size}", rows, dtype=dtype, **facts)
            del steps


if __name__ == "__main__":
    main()
