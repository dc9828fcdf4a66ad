"""A pytest plugin for `scripts/test-gpu`: run one share of the tests until a deadline, and write down each outcome."""

import json
import time
import zlib
from pathlib import Path

import pytest

DETAILS_LENGTH = 4000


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

    def note(self, test, outcome, details=""):
        with self.options.outcomes.open("a", encoding="utf-8") as file:
            print(json.dumps({"test": test, "outcome": outcome, "details": details[-DETAILS_LENGTH:]}), file=file)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        if self.options.only_backend:
            items[:] = [item for item in items if self.options.only_backend in backend_names(item)]
        items.sort(key=urgency)
        items[:] = items[self.options.share :: self.options.shares][: self.options.at_most]
        for item in items:
            self.note(item.nodeid, "not run in time")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        return True if time.time() > self.options.deadline else None  # True stands for done

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.note(report.nodeid, report.outcome, report.longreprtext if report.failed else "")
