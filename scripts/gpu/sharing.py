"""A pytest plugin for `scripts/test-gpu`: run one share of the tests until a deadline, and write down each outcome."""

import json
import os
import sys
import time
import zlib
from pathlib import Path

import pytest

DETAILS_LENGTH = 4000
WAITING, RUNNING = "not run in time", "running"
SPOILT = 70  # the exit status after an error that leaves CUDA unusable


def read_outcomes(path):
    """The last record of each test."""
    whole_lines = path.read_text(encoding="utf-8").split("\n")[:-1]
    return {record["test"]: record for record in map(json.loads, whole_lines)}


def write_outcome(path, test, outcome, details=""):
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps({"test": test, "outcome": outcome, "details": details[-DETAILS_LENGTH:]}), file=file)


def pytest_addoption(parser):
    parser.addoption("--shares", type=int, help="among how many processes the tests are shared")
    parser.addoption("--share", type=int, help="which of them this is")
    parser.addoption("--deadline", type=float, help="the Unix time after which no test starts")
    parser.addoption("--outcomes", type=Path, help="a file that gets a line of JSON for each change of an outcome")
    parser.addoption("--only-backend", help="keep only the tests that take this backend")
    parser.addoption("--at-most", type=int, help="keep only so many tests")


def pytest_configure(config):
    config.pluginmanager.register(Share(config.option))


def backend_names(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return [parameters[name].name for name in ("backend", "compiled_backend") if hasattr(parameters.get(name), "name")]


def urgency(item):
    """What only a GPU can show comes first. The rest is shuffled, so that a deadline cuts into every file alike."""
    if item.get_closest_marker("gpu"):
        rank = 0
    elif "triton" in backend_names(item):
        rank = 1
    else:
        rank = 2
    return rank, zlib.crc32(item.nodeid.encode())


class Share:
    def __init__(self, options):
        self.options = options
        self.report = None  # the one that tells the running test's outcome

    def note(self, test, outcome, details=""):
        write_outcome(self.options.outcomes, test, outcome, details)

    def pytest_collectreport(self, report):
        if report.failed:
            self.note(report.nodeid, "failed", report.longreprtext)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        if self.options.only_backend:
            items[:] = [item for item in items if self.options.only_backend in backend_names(item)]
        items.sort(key=urgency)
        items[:] = items[self.options.share :: self.options.shares][: self.options.at_most]
        earlier = read_outcomes(self.options.outcomes)  # of this share's process before it was started again
        items[:] = [item for item in items if item.nodeid not in earlier or earlier[item.nodeid]["outcome"] == WAITING]
        for item in items:
            self.note(item.nodeid, WAITING)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        if time.time() > self.options.deadline:
            return True  # which stands for done
        self.report = None
        self.note(item.nodeid, RUNNING)
        return None

    def pytest_runtest_logreport(self, report):
        has_failed = self.report is not None and self.report.failed
        if not has_failed and (report.when == "call" or not report.passed):
            self.report = report

    def pytest_runtest_logfinish(self, nodeid):
        """After an illegal access every CUDA call fails, so the process ends, and the next test gets a new one."""
        details = self.report.longreprtext if self.report.failed else ""
        try:
            if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
                sys.modules["torch"].cuda.synchronize()
        except RuntimeError as error:
            self.note(nodeid, "failed", f"{details}\n{str(error).splitlines()[0]}")
            os._exit(SPOILT)
        self.note(nodeid, self.report.outcome, details)
