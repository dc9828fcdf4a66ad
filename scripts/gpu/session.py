"""Run the tests and then the benchmarks on a CUDA device, and keep all that comes out in one JSON file.

It needs torch, NumPy, Triton and pytest. Liger-Kernel and Cut Cross-Entropy are timed too, where they are installed.
A failed test does not stop the benchmarks. Whatever the time limit leaves undone is named in the file.
"""

import argparse
import os
import shlex
import sys
import time
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "scripts/benchmarks")]

import torch  # noqa: E402
from benchmarking import run_benchmarks  # noqa: E402
from results import save  # noqa: E402
from testing import run_tests  # noqa: E402

PACKAGES = ("triton", "liger-kernel", "cut-cross-entropy")
TESTS_SHARE = 0.4  # of the time


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/test-gpu", description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit (default: %(default)s)")
    parser.add_argument("--only", choices=["tests", "benchmarks"], help="run one part, with all the time")
    parser.add_argument("--output", type=Path, help="the JSON file (default: docs/benchmarks/gpu.json)")
    parser.add_argument(
        "--rehearse", action="store_true", help="use no GPU: a few tests and tiny sizes, in Triton's interpreter"
    )
    arguments = parser.parse_args()
    if not arguments.rehearse and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; --rehearse runs without one")
    if arguments.output is None:
        if arguments.rehearse:
            parser.error("--rehearse needs --output, since its times are not for the manual")
        arguments.output = ROOT / "docs/benchmarks/gpu.json"
    return arguments


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def main() -> None:
    arguments = parse_arguments()
    start, seconds = time.time(), 60 * arguments.minutes
    os.environ["TRITON_INTERPRET"] = "1" if arguments.rehearse else "0"
    facts = {package: version_of(package) for package in PACKAGES}
    facts["hardware"] = "Triton's interpreter" if arguments.rehearse else torch.cuda.get_device_name()
    facts["command"] = shlex.join(["scripts/test-gpu", *(["--only", arguments.only] if arguments.only else [])])
    print(facts, flush=True)

    faults = []
    if arguments.only != "benchmarks":
        share = 1 if arguments.only == "tests" else TESTS_SHARE
        report = run_tests(ROOT, deadline=start + share * seconds, rehearse=arguments.rehearse)
        rows = [{"name": outcome, "tests": count} for outcome, count in report.counts.items()]
        save(arguments.output, "tests", rows, columns={"name": "", "tests": "tests"}, failures=report.failures, **facts)
        for name, details in report.failures.items():
            print(f"\n{name}\n{details}")
        faults += report.failures
    if arguments.only != "tests":
        faults += run_benchmarks(arguments.output, facts, deadline=start + seconds, rehearse=arguments.rehearse)

    print(f"\nThe results are in {arguments.output}, after {time.time() - start:.0f} seconds.")
    if faults:
        sys.exit("\n".join(["These failed:", *faults]))


if __name__ == "__main__":
    main()
