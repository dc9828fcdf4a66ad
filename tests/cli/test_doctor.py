import re
from importlib.metadata import version

import pytest

from tests.support.commands import run
from xentw import repairs
from xentw.cli import doctor
from xentw.kernels import describe_backends


def rows(result):
    return dict(re.findall(r"^  (\S+) +(.*)$", result.output, re.MULTILINE))


@pytest.mark.host
def test_a_healthy_install(tmp_path):
    result = run("xentw", "doctor", cwd=tmp_path)
    report = rows(result)
    assert report["torch"] == version("torch")
    assert {"cpu", "reference", *repairs.REPAIRS} <= report.keys()
    assert "on: fairseq's commands know" in result.output
    assert report["safe_loading"].startswith("active")
    # Each host has exactly one of these two faults.
    assert sorted(report[name].split()[0] for name in ("last_batch", "encoder_fast_path")) == ["active", "not"]


@pytest.mark.parametrize(
    ("state", "status"),
    [("skipped: XENTW_SKIP_REPAIRS", 0), ("skipped: does not fit: no such method", 1), ("failed: it raises", 1)],
)
def test_a_repair_that_should_work_and_does_not_is_a_failure(monkeypatch, capsys, state, status):
    repairs.describe()
    monkeypatch.setattr(repairs.REPAIRS["last_batch"], "state", state)
    assert doctor.main([]) == status
    printed = capsys.readouterr().out
    assert re.search(f"last_batch +{state}", printed)
    assert all(f" {words}\n" in printed for words in describe_backends().values())


def test_without_fairseq_and_with_the_hook_off(tmp_path):
    code = "import sys; from xentw.cli.main import main; sys.modules['fairseq'] = None; sys.exit(main(['doctor']))"
    output = run("python", "-c", code, cwd=tmp_path, env={"XENTW_AUTOLOAD": 0}).output
    assert "pip install 'xentw[fairseq]'" in output
    assert "off, by XENTW_AUTOLOAD" in output


@pytest.mark.slow
def test_a_torchaudio_that_does_not_match_torch_is_named(tmp_path):
    (tmp_path / "torchaudio").mkdir()
    (tmp_path / "torchaudio/__init__.py").write_text("raise OSError('libtorchaudio.so: undefined symbol')")
    (tmp_path / "fairseq.py").write_text("import torchaudio")  # Only some versions of fairseq import it at once.
    result = run("xentw", "doctor", env={"PYTHONPATH": tmp_path}, fresh=True, check=False)
    assert result.returncode == 1
    assert "`import fairseq` fails with OSError: libtorchaudio.so" in result.output
    assert "install the torchaudio that was built for torch" in rows(result)["advice"]
