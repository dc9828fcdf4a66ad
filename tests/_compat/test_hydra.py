"""Hydra's private names are still there, and still mean the same."""

import importlib
import inspect
import sys

import pytest
from hydra.core import utils

from xentw._compat import hydra as compat

pytestmark = pytest.mark.host


def test_a_jobs_notes_are_written_by_one_function():
    assert list(inspect.signature(getattr(utils, compat.SAVE_CONFIG)).parameters) == ["cfg", "filename", "output_dir"]
    assert compat.SAVE_CONFIG in inspect.getsource(utils.run_job)


def test_the_optuna_sweeper_is_where_it_was():
    assert callable(importlib.import_module(compat.OPTUNA_SWEEPER).optuna.Study.tell)


def test_errors_are_printed_by_the_module():
    assert "print_exception" in inspect.getsource(compat.error_printer().run_and_report)


def test_the_command_line_is_read(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["program", "-cn", "tiny", "-cd", "conf", "-m", "a=1,2"])
    options = compat.parse_command_line()
    assert (options.config_name, options.config_dir, options.config_path) == ("tiny", "conf", None)


def test_a_config_is_looked_for_in_the_config_dir(tmp_path):
    (tmp_path / "mine.yaml").write_text("a: 1")
    places = {"module": "fairseq_cli.hydra_train", "config_path": "../fairseq/config"}
    assert compat.config_exists("mine", **places, config_dir=str(tmp_path))
    assert not compat.config_exists("mine", **places, config_dir=None)
