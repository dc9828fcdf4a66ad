"""Nothing that a teacher's file holds is run."""

import pathlib

import pytest
import torch

from tests.support.comparing import load_checkpoint
from tests.support.teachers import opened, save_teacher, with_options

REFUSED = "which fairseq would run as Python"


def touching(path):
    return f"[20 + 0 * len(str(open({str(path)!r}, 'w')))]"


def test_an_option_is_refused_before_fairseq_evaluates_it(student, teacher, tmp_path):
    path = with_options(teacher, tmp_path / "code.pt", "model", adaptive_softmax_cutoff=touching(tmp_path / "ran"))
    with pytest.raises(ValueError, match=f"--teacher .*code.pt: its option adaptive_softmax_cutoff .*{REFUSED}"):
        opened(student.task, path)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_that_the_teachers_options_name_is_checked_too(student, data, teacher, tmp_path):
    layers = "--encoder-layers [(8,3)]*2 --decoder-layers [(8,3)]*2 --encoder-embed-dim 8 --decoder-embed-dim 8".split()
    save_teacher(tmp_path / "conv.pt", data, ["--arch", "fconv_self_att", *layers])
    opened(student.task, tmp_path / "conv.pt")
    inner = with_options(teacher, tmp_path / "in.pt", "model", adaptive_softmax_cutoff=touching(tmp_path / "ran"))
    fusion = {"pretrained": "True", "pretrained_checkpoint": str(inner)}
    with pytest.raises(ValueError, match=REFUSED):
        opened(student.task, with_options(tmp_path / "conv.pt", tmp_path / "out.pt", "model", **fusion))
    assert not (tmp_path / "ran").exists()


def test_a_teachers_user_dir_is_not_imported(student, teacher, tmp_path):
    package = tmp_path / "their_code"
    package.mkdir()
    (package / "__init__.py").write_text(touching(tmp_path / "ran"))
    path = tmp_path / "teacher.pt"
    with_options(teacher, path, "common", user_dir=str(package))
    opened(student.task, with_options(path, path, "model", user_dir=str(package)))
    with pytest.raises(ValueError, match=r"architecture their_model is unknown.*give this command the --user-dir"):
        opened(student.task, with_options(path, path, "model", _name="their_model"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["text", "cut short", "bare weights", "an object"])
def test_a_file_that_is_no_safe_checkpoint_is_refused(student, tmp_path, teacher, monkeypatch, kind):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # the default before torch 2.6
    path, state = tmp_path / "teacher.pt", load_checkpoint(teacher.parent, teacher.name)
    if kind in ("text", "cut short"):
        path.write_bytes(b"t0 1\n" if kind == "text" else teacher.read_bytes()[:2000])
    else:
        torch.save(state["model"] if kind == "bare weights" else state | {"note": pathlib.PurePosixPath("a")}, path)
    with pytest.raises(ValueError, match=r"--teacher \S*teacher.pt is not a checkpoint"):
        opened(student.task, path)
