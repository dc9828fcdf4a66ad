import importlib
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.commands import run
from xentw import repairs
from xentw.cli import doctor
from xentw.kernels import describe_backends
from xentw.repairs.patching import State


def rows(result):
    return dict(re.findall(r"^  (\S+) +(.*)$", result.output, re.MULTILINE))


@pytest.mark.host
def test_a_healthy_install(tmp_path):
    result = run("xentw", "doctor", cwd=tmp_path)
    report = rows(result)
    assert report["torch"] == version("torch")
    assert {"cpu", "reference", *repairs.REPAIRS} <= report.keys()
    assert "on: fairseq's commands know" in result.output
    assert not re.search("Warning|INFO|DEBUG", result.output)
    assert report["safe_loading"].startswith("active")
    # Each host has exactly one of these two faults.
    assert sorted(report[name].split()[0] for name in ("last_batch", "encoder_fast_path")) == ["active", "not"]


@pytest.mark.parametrize(("state", "status"), [(State.SKIPPED, 0), (State.MISFIT, 1), (State.FAILED, 1)])
def test_a_repair_that_should_work_and_does_not_is_a_failure(monkeypatch, capsys, state, status):
    importlib.import_module("xentw.plugin")
    monkeypatch.setattr(repairs.REPAIRS["last_batch"], "state", state)
    monkeypatch.setattr(repairs.REPAIRS["last_batch"], "cause", "no such method")
    assert doctor.main([]) == status
    printed = capsys.readouterr().out
    assert re.search(f"last_batch +{state.value}: no such method", printed)
    assert all(f" {words}\n" in printed for words in describe_backends().values())


def test_without_fairseq_and_with_the_hook_off(tmp_path):
    code = "import sys; from xentw.cli.main import main; sys.modules['fairseq'] = None; sys.exit(main(['doctor']))"
    output = run("python", "-c", code, cwd=tmp_path, env={"XENTW_AUTOLOAD": 0}).output
    assert "pip install 'xentw[fairseq]'" in output
    assert "off, by XENTW_AUTOLOAD" in output


def test_an_unknown_name_to_skip_is_a_failure(monkeypatch, capsys):
    monkeypatch.setenv("XENTW_SKIP_REPAIRS", "last_batches")
    assert doctor.main([]) == 1
    assert "there is no repair 'last_batches'" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("failing", "status"), [("fairseq", 1), ("torchaudio", 0)])
def test_a_torchaudio_that_does_not_match_torch_is_named(tmp_path, failing, status):
    (tmp_path / "torchaudio").mkdir()
    (tmp_path / "torchaudio/__init__.py").write_text("raise OSError('libtorchaudio.so: undefined symbol')")
    if failing == "fairseq":  # Only some versions of fairseq import it at once.
        (tmp_path / "fairseq.py").write_text("import torchaudio")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    result = run("xentw", "doctor", env={"PYTHONPATH": path}, fresh=True, check=False)
    assert result.returncode == status
    assert f"`import {failing}` fails with OSError: libtorchaudio.so" in result.output
    assert "install the torchaudio that was built for torch" in rows(result)["advice"]


def test_a_reader_that_leaves_early_is_no_error():
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    command = [Path(sys.executable).with_name("xentw"), "doctor"]
    ended = subprocess.run(command, stdout=writing_end, stderr=subprocess.PIPE, text=True, check=False)
    os.close(writing_end)
    assert ended.stderr == ""
