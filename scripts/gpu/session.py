"""Run the tests and then the benchmarks on a CUDA device, and keep all that comes out in one JSON file.

It needs torch, NumPy, Triton and pytest. Liger-Kernel and Cut Cross-Entropy are timed too, where they are installed.
A failed test does not stop the benchmarks. The last lines sum up the times, the failures and what was not reached.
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
from benchmarking import Job, chosen_jobs, run_benchmarks  # noqa: E402
from results import Row, save  # noqa: E402
from summary import faults, summary  # noqa: E402
from testing import LONGEST_TEST, Report, run_tests  # noqa: E402

PACKAGES = ("triton", "liger-kernel", "cut-cross-entropy")
TESTS = ("tests/kernels", "tests/losses", "--ignore=tests/kernels/cpu", "-m", "not xla", "-k", "not onnx")
REHEARSED_TESTS = ("--only-backend=triton", "--at-most=6")  # in each process
TESTS_SHARE = 0.3  # of the time, in which they may start
MOST_PROCESSES = 8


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


def test(arguments: argparse.Namespace, start: float, seconds: float) -> Report:
    share = 1 if arguments.only == "tests" else TESTS_SHARE
    # The last test to start has the time to show that it hangs, unless the whole run is too short for that.
    last_start = start + min(share * seconds, max(seconds - LONGEST_TEST, seconds / 2))
    return run_tests(
        ROOT,
        [*TESTS, *(REHEARSED_TESTS if arguments.rehearse else ["--gpu"])],
        processes=2 if arguments.rehearse else min(MOST_PROCESSES, len(os.sched_getaffinity(0))),
        last_start=last_start,
        deadline=start + seconds,
    )


def main() -> None:
    arguments = parse_arguments()
    start, seconds = time.time(), 60 * arguments.minutes
    os.environ["TRITON_INTERPRET"] = "1" if arguments.rehearse else "0"
    facts = {package: version_of(package) for package in PACKAGES}
    facts["hardware"] = "Triton's interpreter" if arguments.rehearse else torch.cuda.get_device_name()
    facts["command"] = shlex.join(["scripts/test-gpu", *(["--only", arguments.only] if arguments.only else [])])
    print(facts, flush=True)

    report = None
    jobs = [] if arguments.only == "tests" else chosen_jobs(arguments.rehearse)
    results: dict[Job, list[Row]] = {}
    if arguments.only != "benchmarks":
        report = test(arguments, start, seconds)
        rows = [{"name": outcome, "tests": count} for outcome, count in report.counts.items() if count]
        save(arguments.output, "tests", rows, columns={"name": "", "tests": "tests"}, failures=report.failures, **facts)
        for name, details in report.failures.items():
            print(f"\n{name}\n{details}", flush=True)
    for job, rows in run_benchmarks(jobs, deadline=start + seconds, rehearse=arguments.rehearse):
        results[job] = rows
        save(arguments.output, job.key, rows, dtype=job.dtype, **facts)
    for job in jobs:
        if job not in results:  # so that the file keeps no table of an earlier run under this key
            rows = [{"name": "all", "failure": "not run: the time was up"}]
            save(arguments.output, job.key, rows, dtype=job.dtype, **facts)

    print(f"\nSummary: {facts['hardware']}, torch {torch.__version__}, {time.time() - start:.0f} seconds.")
    print(f"The details are in {arguments.output}.\n\n{summary(report, jobs, results)}")
    sys.exit(1 if faults(report, results) else 0)


if __name__ == "__main__":
    main()
