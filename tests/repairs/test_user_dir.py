import importlib.util
import sys
from argparse import Namespace
from pathlib import Path

import pytest
from fairseq import utils

import xentw
from tests.support.training import train

PACKAGE = Path(xentw.__file__).parent
ONE_UPDATE = "--max-update 1 --no-save --disable-validation".split()
HOOK_OFF = {"XENTW_AUTOLOAD": 0}


@pytest.mark.parametrize("spelling", ["xentw", f"{PACKAGE}/../xentw/", "link"])
def test_with_the_hook_nothing_is_left_to_import(tmp_path, monkeypatch, spelling):
    (tmp_path / "link").symlink_to(PACKAGE)
    monkeypatch.chdir(tmp_path)
    path = list(sys.path)
    utils.import_user_module(Namespace(user_dir=spelling))
    assert sys.path == path


@pytest.mark.slow
def test_the_bare_name_without_the_hook(data, tmp_path):
    # A wheel puts xentw beside fairseq, which is where fairseq looks. This editable install does not, so lay that out.
    site = tmp_path / "site"
    (site / "fairseq").mkdir(parents=True)
    for entry in Path(importlib.util.find_spec("fairseq").origin).parent.iterdir():
        (site / "fairseq" / entry.name).symlink_to(entry)
    (site / "xentw").symlink_to(PACKAGE)
    env = HOOK_OFF | {"PYTHONPATH": site}
    result = train(data, tmp_path, *ONE_UPDATE, "--user-dir", "xentw", cwd=tmp_path, env=env, fresh=True)
    assert result.series("num_updates") == [1]
