"""The tests that take a backend, shared among several processes: most of their time goes to compiling kernels."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

FOLDERS = ("tests/kernels", "tests/losses")
MOST_PROCESSES = 8
REHEARSED_TESTS = 6  # in each process
GRACE_SECONDS = 20  # for the test that is running at the deadline


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)  # by outcome
    failures: dict[str, str] = field(default_factory=dict)  # the details, by test


def run_tests(root: Path, deadline: float, rehearse: bool) -> Report:
    processes = 2 if rehearse else max(1, min(MOST_PROCESSES, len(os.sched_getaffinity(0))))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "tests.support.sharing"]
    command += ["--tb=short", "-m", "not xla", "-k", "not onnx", "--ignore=tests/kernels/cpu", *FOLDERS]
    command += [f"--shares={processes}", f"--deadline={deadline - GRACE_SECONDS}"]
    if rehearse:
        command += ["--only-backend=triton", f"--at-most={REHEARSED_TESTS}"]
    else:
        command += ["--gpu"]
    print(f"Running the tests in {processes} processes.", flush=True)

    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        shares = [_Share(command, number, root, Path(folder)) for number in range(processes)]
        try:
            for share in shares:
                share.add_to(report, deadline)
        finally:
            for share in shares:
                share.process.kill()
    if not report.counts["passed"] and not report.failures:
        report.failures["the tests"] = "None has run: give them more time with --minutes."
    return report


class _Share:
    """One pytest process."""

    def __init__(self, command: list[str], number: int, root: Path, folder: Path) -> None:
        self.name = f"pytest process {number}"
        self.outcomes = folder / f"{number}.jsonl"
        self.log = folder / f"{number}.log"
        self.outcomes.touch()
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, f"--share={number}", f"--outcomes={self.outcomes}"],
                cwd=root,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def add_to(self, report: Report, deadline: float) -> None:
        try:
            status = self.process.wait(max(0, deadline - time.time()))
        except subprocess.TimeoutExpired:
            self.process.kill()
            status = 0  # its other tests count as not run
        whole_lines = self.outcomes.read_text(encoding="utf-8").split("\n")[:-1]
        records = {record["test"]: record for record in map(json.loads, whole_lines)}  # the last word on each
        report.counts.update(record["outcome"] for record in records.values())
        failures = {test: record["details"] for test, record in records.items() if record["outcome"] == "failed"}
        report.failures |= failures
        if status != 0 and not failures:  # it could not collect the tests, or it crashed
            report.failures[self.name] = f"Exit status {status}.\n{self.log.read_text(errors='replace')[-4000:]}"
