import importlib
from pathlib import Path

import pytest

from tests.support.commands import run
from xentw.demo import pipeline


@pytest.fixture
def experiment(monkeypatch):
    """Imports a script of scripts/experiments by its name."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts/experiments")
    return importlib.import_module


@pytest.fixture
def commands(monkeypatch):
    """Those that a script has run. They are the real ones, without a fresh import of torch for each."""
    ran = []

    def forked(command, log, **_):
        ran.append([str(word) for word in command])
        log.write_text(run(*command).output)

    monkeypatch.setattr(pipeline, "run", forked)
    return ran
