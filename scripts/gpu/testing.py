"""The tests that take a backend, shared among several processes: most of their time goes to compiling kernels.

A test that hangs, crashes or leaves CUDA unusable has failed, and the tests after it run in a new process.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sharing import RUNNING, WAITING, read_outcomes, write_outcome

LONGEST_TEST = 120  # seconds, compiling included
CUT_OFF = "cut off by the time limit"
_POLL_SECONDS = 0.1


@dataclass
class Report:
    counts: Counter[str] = field(default_factory=Counter)  # by outcome
    failures: dict[str, str] = field(default_factory=dict)  # the details, by test
    cut_off: list[str] = field(default_factory=list)


def run_tests(root: Path, arguments: Sequence[str], *, processes: int, last_start: float, deadline: float) -> Report:
    """Run pytest with these arguments. No test starts after `last_start`, and none runs after `deadline`."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "sharing"]
    command += ["--continue-on-collection-errors", "-o", f"faulthandler_timeout={0.9 * LONGEST_TEST}"]
    # This machine may lack Numba, and its torch warns of other things. Only a failed trial stops a test.
    command += ["-o", "filterwarnings=error:(?s).*xentw will use"]
    command += [f"--shares={processes}", f"--deadline={last_start}", *arguments]
    print(f"Running the tests in {processes} processes.", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        shares = [_Share(command, number, root, Path(folder), last_start) for number in range(processes)]
        try:
            running = shares
            while running and time.time() < deadline:
                time.sleep(_POLL_SECONDS)
                running = [share for share in running if share.goes_on()]
        finally:
            for share in shares:
                share.stop()
        records = {test: record for share in shares for test, record in read_outcomes(share.outcomes).items()}

    report = Report()
    for test, record in records.items():
        report.counts[CUT_OFF if record["outcome"] == RUNNING else record["outcome"]] += 1
        if record["outcome"] == RUNNING:
            report.cut_off.append(test)
        if record["outcome"] == "failed":
            report.failures[test] = record["details"]
    if not report.counts["passed"] and not report.failures:
        report.failures["the tests"] = "None has run: give them more time with --minutes."
    return report


class _Share:
    """One share of the tests, and the pytest process that is running them."""

    def __init__(self, command: list[str], number: int, root: Path, folder: Path, last_start: float) -> None:
        self.name = f"pytest process {number}"
        self.outcomes = folder / f"{number}.jsonl"
        self.log = folder / f"{number}.log"
        self.command = [*command, f"--share={number}", f"--outcomes={self.outcomes}"]
        self.root = root
        self.last_start = last_start
        self._start()

    def goes_on(self) -> bool:
        """Whether its tests are still running, if need be in a new process."""
        status = self.process.poll()
        if status is None and time.time() - self.outcomes.stat().st_mtime < LONGEST_TEST:
            return True
        self.stop()
        outcomes = self._read()
        running = [test for test, outcome in outcomes.items() if outcome == RUNNING]
        has_run_a_test = self._count_started(outcomes) > self.started_before
        if running or (status != 0 and not has_run_a_test):
            ending = f"It hung for {LONGEST_TEST} seconds." if status is None else f"Its process ended with {status}."
            details = f"{self.log.read_text(errors='replace')}\n{ending}"
            write_outcome(self.outcomes, running[0] if running else self.name, "failed", details)
        if has_run_a_test and WAITING in outcomes.values() and time.time() < self.last_start:
            self._start()
            return True
        return False

    def stop(self) -> None:
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)  # with the ranks that a test may have started
            self.process.wait()

    def _start(self) -> None:
        self.outcomes.touch()
        self.started_before = self._count_started(self._read())
        paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(paths)}
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.root, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def _read(self) -> dict[str, str]:
        return {test: record["outcome"] for test, record in read_outcomes(self.outcomes).items()}

    @staticmethod
    def _count_started(outcomes: dict[str, str]) -> int:
        return sum(outcome != WAITING for outcome in outcomes.values())
