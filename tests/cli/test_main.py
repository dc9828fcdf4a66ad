import sys

import pytest

from xentw.cli.main import COMMANDS, install_command, main


def test_no_arguments_list_every_command(capsys):
    with pytest.raises(SystemExit):
        main([])
    printed = capsys.readouterr().out
    assert all(f"\n  {command} " in printed for command in COMMANDS)


def test_an_unknown_command_names_the_known_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["swep"])
    assert "sweep" in capsys.readouterr().err


def test_a_users_mistake_is_one_line(tmp_path, capsys):
    assert main(["report", str(tmp_path / "absent")]) == 1
    assert capsys.readouterr().err == f"xentw report: error: {tmp_path}/absent is not a folder\n"


@pytest.mark.parametrize(
    ("arguments", "missing", "extra"),
    [
        (["demo"], "fairseq_cli", "fairseq"),
        (["sweep", "hydra/sweeper=optuna"], "hydra_plugins.hydra_optuna_sweeper", "sweep"),
    ],
)
def test_a_missing_package_names_its_extra(monkeypatch, capsys, arguments, missing, extra):
    monkeypatch.setitem(sys.modules, missing, None)
    assert main(arguments) == 1
    assert f"pip install 'xentw[{extra}]'" in capsys.readouterr().err


@pytest.mark.parametrize(("python", "with_uv"), [((3, 10, 9), {"fairseq", "sweep", "xla"}), ((3, 11, 0), {"xla"})])
def test_uv_is_advised_where_pip_fails(monkeypatch, python, with_uv):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", python)
        advice = {extra: install_command(extra) for extra in ("fairseq", "sweep", "xla", "plot")}
    assert {extra for extra in advice if f"uv pip install 'xentw[{extra}]'" in advice[extra]} == with_uv
    assert advice["plot"] == "pip install 'xentw[plot]'"
