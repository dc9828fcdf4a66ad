"""The loader on each torch. It runs without fairseq too, as the lowest versions are tested."""

import argparse
import io
import runpy
import tarfile
import zipfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

pytestmark = pytest.mark.host

# By its path, since its package imports fairseq.
load = runpy.run_path(str(Path(__file__).parents[2] / "xentw/checkpoints/unpickling.py"))["load_weights_only"]
CONTENT = {"cfg": argparse.Namespace(lr=[0.1]), "counts": np.arange(4), "mean": np.float64(2), "w": torch.ones(2)}


def assert_is_the_content(found):
    assert found["cfg"] == CONTENT["cfg"]
    assert [found[key].tolist() for key in ("counts", "mean", "w")] == [[0, 1, 2, 3], 2, [1, 1]]


@pytest.mark.parametrize("module", [b"numpy.core.multiarray", b"numpy._core.multiarray"])
def test_arrays_of_either_numpy_load(tmp_path, module):
    saved = io.BytesIO()
    torch.save(CONTENT, saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(tmp_path / "c.pt", "w") as renamed:
        for name in source.namelist():
            content = source.read(name).replace(b"numpy._core.multiarray", b"numpy.core.multiarray")
            renamed.writestr(name, content.replace(b"numpy.core.multiarray", module))
    assert module in (tmp_path / "c.pt").read_bytes()
    assert_is_the_content(load(tmp_path / "c.pt"))


@pytest.mark.parametrize("is_zip", [True, False])
def test_both_of_torchs_formats_load(tmp_path, is_zip):
    torch.save(CONTENT, tmp_path / "c.pt", _use_new_zipfile_serialization=is_zip)
    torch.serialization.clear_safe_globals()
    assert_is_the_content(load(tmp_path / "c.pt"))


def test_another_type_is_refused_by_name(tmp_path):
    torch.save({"model": Fraction(1, 2)}, tmp_path / "c.pt")
    with pytest.raises(ValueError, match=r"c\.pt .* holds a fractions\.Fraction"):
        load(tmp_path / "c.pt")


def test_other_kinds_of_file_are_refused(tmp_path):
    torch.save(CONTENT, tmp_path / "whole")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "whole").read_bytes()[:600])
    (tmp_path / "empty.pt").touch()
    with tarfile.open(tmp_path / "tar.pt", "w") as archive:
        archive.add(tmp_path / "whole", "pickle")
    torch.jit.save(torch.jit.trace(torch.nn.Identity(), torch.ones(1)), tmp_path / "script.pt")
    for name in ("cut.pt", "empty.pt", "tar.pt", "script.pt"):
        with pytest.raises(ValueError, match="cut short, or is another kind of file"):
            load(tmp_path / name)
