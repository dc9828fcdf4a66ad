import importlib
import sys
from pathlib import Path

import pytest

from xentw._compat.extras import LOWEST, require

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("package", "version"), [("transformers", "4.57.6"), ("accelerate", "1.9.0")])
def test_importing_raises_below_the_lowest_version(package, version, monkeypatch):
    importlib.import_module("xentw.transformers")
    monkeypatch.setattr(sys.modules[package], "__version__", version)
    monkeypatch.delitem(sys.modules, "xentw.transformers")
    with pytest.raises(ImportError, match=f"needs {package} {LOWEST[package]} or later, not {version}"):
        importlib.import_module("xentw.transformers")


@pytest.mark.parametrize("version", ["1.12.0", "1.12.0.dev0", "1.100.1", "2.0.0rc1"])
def test_later_versions_pass(version, monkeypatch):
    monkeypatch.setattr("accelerate.__version__", version)
    assert require("accelerate", extra="transformers") is None


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(ModuleNotFoundError, match=r"not installed: install xentw with the extra \[trl\]"):
        require("trl", extra="trl")


@pytest.mark.parametrize("package", LOWEST)
def test_the_lowest_version_is_the_one_that_is_declared_and_tested(package):
    pins = "fork.txt" if package == "trl" else "lowest-transformers.txt"
    assert f'"{package}>={LOWEST[package]}"' in (ROOT / "pyproject.toml").read_text()
    assert f"{package}=={LOWEST[package]}.0" in (ROOT / "constraints" / pins).read_text().splitlines()
