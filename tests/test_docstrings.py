"""Every example in the package's docstrings runs, and prints what it shows."""

import doctest
import importlib
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
EXTRAS = ("transformers", "trl")  # not every environment has these, and xentw's package of the same name needs each


def modules_with_examples():
    missing = tuple(f"xentw.{extra}" for extra in EXTRAS if find_spec(extra) is None)
    for path in sorted(ROOT.glob("xentw/**/*.py")):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if ">>> " in path.read_text(encoding="utf-8") and not name.startswith(missing):
            yield name


def test_the_modules_are_found():
    assert {"xentw.losses.functional", "xentw.criterions.flags"} <= set(modules_with_examples())


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_the_examples_run(name, tmp_path, monkeypatch):
    if name.startswith("xentw.trl"):  # TRL reports each new trainer to the hub
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    outcome = doctest.testmod(importlib.import_module(name), verbose=False, optionflags=doctest.ELLIPSIS)
    assert outcome.attempted > 0
    assert outcome.failed == 0
