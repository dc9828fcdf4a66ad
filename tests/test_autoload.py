"""The start-up hook. Tests of the import machinery alone use a tiny package named fairseq, to start in milliseconds."""

import importlib.util
import re
from pathlib import Path

import pytest

from tests.support.commands import run

PLUGIN = "import fairseq; assert fairseq.complete; print('plugin loaded')"


@pytest.fixture
def python(tmp_path):
    """Run code in a folder with the given files, and with small packages in front of the real ones."""

    def run_code(code, files=None, env=None, check=True):
        defaults = {"fairseq/__init__.py": "complete = True", "xentw/__init__.py": "", "xentw/plugin.py": PLUGIN}
        for name, content in (defaults | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        return run("python", "-c", code, cwd=tmp_path, env=env, check=check).output

    return run_code


def test_start_up_imports_nothing_but_the_hook():
    folder = Path(importlib.util.find_spec("_xentw_autoload").origin).parent
    code = "import os, sys; before = set(sys.modules); import _xentw_autoload; print(set(sys.modules) - before)"
    assert run("python", "-S", "-c", code, cwd=folder).output == "{'_xentw_autoload'}\n"


@pytest.mark.parametrize(
    "code",
    [
        "import fairseq",
        "import xentw, fairseq",
        "import xentw.plugin, fairseq",
        "import fairseq, xentw.plugin",
        "import importlib, fairseq; importlib.reload(fairseq)",
    ],
)
def test_the_plugin_loads_once_in_any_order(python, code):
    assert python(code) == "plugin loaded\n"


def test_a_probe_neither_loads_the_plugin_nor_uses_up_the_hook(python):
    code = "import importlib.util as u; print(u.find_spec('fairseq').loader.is_package('fairseq')); import fairseq"
    assert python(code) == "True\nplugin loaded\n"


def test_fairseq_keeps_its_own_loader(python):
    code = "import fairseq as f; print(type(f.__loader__).__name__, f.__loader__ is f.__spec__.loader)"
    assert python(code).endswith("SourceFileLoader True\n")


def test_the_hook_outlives_a_failed_import(python):
    fairseq = "import sys; complete = sys.mended"
    code = "import sys\ntry: import fairseq\nexcept AttributeError: sys.mended = True; print('failed')\nimport fairseq"
    assert python(code, {"fairseq/__init__.py": fairseq}) == "failed\nplugin loaded\n"


def test_a_failing_plugin_does_not_break_the_import(python):
    output = python("import fairseq; print('imported')", {"xentw/plugin.py": "from fairseq import missing_name"})
    assert "xentw could not be loaded" in output
    assert "missing_name" in output
    assert "imported\n" in output


@pytest.mark.parametrize("code", ["import fairseq_cli.train", "import fairseq, fairseq_cli.train"])
def test_a_failing_plugin_stops_a_command_unless_the_hook_is_off(python, code):
    files = {
        "fairseq_cli/__init__.py": "",
        "fairseq_cli/train.py": "import fairseq; print('training', 'begins')",
        "xentw/plugin.py": "from fairseq import missing_name",
    }
    output = python(code, files, check=False)
    assert "training begins" not in output
    *_, last_line = output.splitlines()
    assert re.match("RuntimeError: xentw could not be loaded.*missing_name.*XENTW_AUTOLOAD=0", last_line)
    assert python(code, files, env={"XENTW_AUTOLOAD": 0}) == "training begins\n"


@pytest.mark.parametrize("package", ["checkpoints", "corpora", "criterions", "tasks"])
@pytest.mark.parametrize("exports", ["", "from .part import name"])
def test_the_plugin_waits_for_a_module_of_its_own_that_imports_fairseq(python, package, exports):
    files = {
        f"xentw/{package}/__init__.py": exports,
        f"xentw/{package}/part.py": "import fairseq; name = 'whole'",
        "xentw/plugin.py": f"from xentw.{package}.part import name; print(name)",
    }
    assert python(f"import xentw.{package}.part", files) == "whole\n"


def real_tail():
    """The end of the real `xentw/__init__.py`, which is all that it does about fairseq."""
    source = Path(importlib.util.find_spec("xentw").origin).read_text(encoding="utf-8")
    return {"xentw/__init__.py": "import sys\n" + source[source.index("if sys.modules") :]}


def test_importing_the_library_after_fairseq_survives_a_failing_plugin(python):
    output = python("import fairseq, xentw; print('imported')", real_tail() | {"xentw/plugin.py": "1 / 0"})
    assert output.count("xentw could not be loaded") == 1
    assert "imported\n" in output


@pytest.mark.parametrize(
    ("code", "output"),
    [
        ("import fairseq", ""),
        ("import fairseq, xentw", ""),
        ("import xentw, fairseq", ""),
        ("import fairseq, xentw.plugin", "plugin loaded\n"),
        ("import fairseq, xentw.tasks", "plugin loaded\n"),  # as --user-dir does
        ("import xentw.criterions", "plugin loaded\n"),
    ],
)
def test_with_the_hook_off_the_plugin_loads_only_when_asked_for(python, code, output):
    files = real_tail() | {"xentw/tasks/__init__.py": "", "xentw/criterions/__init__.py": ""}
    assert python(code, files, env={"XENTW_AUTOLOAD": "0"}) == output


def test_a_bare_clone_needs_no_pth_file(python):
    forget = "import sys; sys.meta_path.remove(sys.modules.pop('_xentw_autoload')._Finder)"
    assert python(f"{forget}; import fairseq; print('first'); import xentw", real_tail()) == "first\nplugin loaded\n"


def test_a_command_can_be_patched_although_it_is_what_imports_fairseq(python):
    files = {
        "fairseq_cli/__init__.py": "",
        "fairseq_cli/train.py": "import fairseq\nmain = 'original'",
        "xentw/plugin.py": "from _xentw_autoload import after_import\n"
        "after_import('fairseq_cli.train', lambda train: setattr(train, 'main', 'patched ' + train.main))",
    }
    assert python("from fairseq_cli.train import main; print(main)", files) == "patched original\n"


@pytest.mark.slow
@pytest.mark.parametrize("first", ["xentw", "xentw.criterions.base", "xentw.checkpoints.resuming", "xentw.plugin"])
def test_the_real_plugin_loads_whatever_is_imported_first(tmp_path, first):
    code = f"import {first}, fairseq; print(list(fairseq.criterions.CRITERION_REGISTRY))"
    output = run("python", "-c", code, cwd=tmp_path).output
    assert "'label_smoothed_xent_w'" in output
    assert "xentw could not" not in output
