"""Time forward plus backward beside the peers, in one run. Needs no install: torch, and Numba or Triton.

    python scripts/benchmarks/library.py [CASE ...] [--device cuda] [--shape 4096x32768] [--output FILE.json]

Every case has 10% padding. All but `peers` and `token_scores` have smoothing 0.1, and class weights for each peer that
takes them; stock fairseq has none. All get huge pages, unless THP_MEM_ALLOC_ENABLE=0 is set.
"""

import argparse
import sys
from pathlib import Path

from results import save, use_huge_pages

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

HEAD = "2048x18728x256"  # rows x classes x width
SHAPES = {
    "loss": ["4096x32768"],
    "sizes": ["32x28", "1024x28", "32x1000", "256x1000", "512x4000", "1024x8192", "32x131072"],
    "images": ["8x19x256x512"],
    "fused": ["3584x6632x512", HEAD, "4096x32768x512"],
    "capped": [HEAD],
    "focal_and_z_loss": [HEAD],
    "peers": [HEAD],
    "sampled_flat": [HEAD],
    "sampled_confident": [HEAD],
    "distillation": [HEAD],
    "jsd": [HEAD],
    "saved_teacher": [HEAD],
    "token_scores": [HEAD],
    "rdrop": [HEAD],
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(SHAPES)}; by default all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="float32; bfloat16 on CUDA")
    parser.add_argument("--shape", action="append", help="such as 4096x32768, in place of the usual shapes")
    parser.add_argument("--zipf", action="store_true", help="a few common classes and many rare ones, as in text")
    parser.add_argument("--only", action="append", help="time only the rows whose name holds this")
    parser.add_argument("--skip", action="append", default=[], help="leave out the rows whose name holds this")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--brief", action="store_true", help="give one round to a peer that takes over half a second")
    parser.add_argument("--output", type=Path, help="a JSON file to keep the tables in")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(SHAPES):
        parser.error(f"unknown case {unknown.pop()}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    use_huge_pages()
    import torch
    from problems import Setting
    from running import is_ours, run_case

    device = torch.device(arguments.device)
    if device.type == "cuda":
        facts = {"dtype": arguments.dtype or "bfloat16", "hardware": torch.cuda.get_device_name()}
    else:
        facts = {"dtype": arguments.dtype or "float32", "threads": torch.get_num_threads()}

    def wanted(name: str) -> bool:
        is_chosen = arguments.only is None or any(word in name for word in arguments.only)
        return is_chosen and not any(word in name for word in arguments.skip)

    failed = []
    for case in arguments.cases or SHAPES:
        for size in arguments.shape or SHAPES[case]:
            shape = tuple(map(int, size.split("x")))
            setting = Setting(shape=shape, dtype=getattr(torch, facts["dtype"]), device=device, zipf=arguments.zipf)
            measured = run_case(case, setting, rounds=arguments.rounds, wanted=wanted, brief=arguments.brief)
            if measured.rows:
                save(arguments.output, f"{case} {size}", measured.rows, subject=measured.subject, **facts)
            if any(is_ours(row["name"]) and "failure" in row for row in measured.rows):
                failed.append(f"{case} {size}")
    if failed:
        sys.exit(f"xentw failed in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
