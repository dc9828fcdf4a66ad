import argparse
import pickle
import resource
import signal
from pathlib import Path

import pytest
import torch

from tests.support.ranks import call_in_fork

pytestmark = pytest.mark.host


def _copy_until_the_disk_is_full(source, destination):
    from fairseq.file_io import PathManager

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    PathManager.copy(str(source), str(destination), overwrite=True)


def test_an_interrupted_copy_leaves_the_old_checkpoint_whole(tmp_path):
    new, last = tmp_path / "checkpoint2.pt", tmp_path / "checkpoint_last.pt"
    new.write_bytes(bytes(5000))
    last.write_bytes(b"old")
    with pytest.raises(OSError, match="File too large"):
        call_in_fork(_copy_until_the_disk_is_full, new, last)
    assert last.read_bytes() == b"old"


def _load(path):
    from fairseq import checkpoint_utils

    with torch.serialization.safe_globals([argparse.Namespace]):
        pass  # A user's own block must not undo the repair.
    checkpoint_utils.load_checkpoint_to_cpu(str(path))


def test_safe_loading_stays_on(tmp_path):
    torch.save({"args": argparse.Namespace(), "model": Path("not allowed")}, tmp_path / "checkpoint.pt")
    with pytest.raises(pickle.UnpicklingError, match="Unsupported global: GLOBAL pathlib"):
        call_in_fork(_load, tmp_path / "checkpoint.pt")
