import importlib.util
from pathlib import Path

import pytest

import xentw
from tests.support.training import train

PACKAGE = Path(xentw.__file__).parent
ONE_UPDATE = "--max-update 1 --no-save --disable-validation".split()
HOOK_OFF = {"XENTW_AUTOLOAD": 0}


@pytest.mark.parametrize("spelling", ["xentw", f"{PACKAGE}/../xentw/", "link"])
def test_with_the_hook(data, tmp_path, spelling):
    (tmp_path / "link").symlink_to(PACKAGE)
    result = train(data, tmp_path, *ONE_UPDATE, "--user-dir", spelling, cwd=tmp_path)
    assert result.series("num_updates") == [1]


@pytest.mark.slow
@pytest.mark.host
def test_a_path_without_the_hook(data, tmp_path):
    result = train(data, tmp_path, *ONE_UPDATE, "--user-dir", PACKAGE, cwd=tmp_path, env=HOOK_OFF, fresh=True)
    assert result.series("num_updates") == [1]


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
