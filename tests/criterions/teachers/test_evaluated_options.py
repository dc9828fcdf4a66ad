"""Nothing that a teacher's file holds is run."""

import pathlib
import re
from argparse import Namespace

import fairseq
import numpy as np
import pytest
import torch

from tests.support.comparing import load_checkpoint
from tests.support.teachers import distillation, save_teacher, with_options
from xentw.criterions.teachers.evaluated_options import check_options

REFUSED = "which fairseq would run as Python"


@pytest.mark.parametrize(
    "value",
    [
        "20,40",
        " [(512, 3)] * 9 + [(2 ** 10, 3)] * 4",
        "True",
        "{'name': 'linformer', 'k': -2 * 8}",
        "",
        6,
        None,
        [1, 2],
    ],
)
def test_literals_and_arithmetic_pass(value):
    check_options({"model": Namespace(decoder_layers=value, save_dir="runs (old)", tpu="${common.tpu}")})


@pytest.mark.parametrize(
    "value",
    [
        "len('a')",
        "torch",
        "().__class__",
        "[x for x in (1,)]",
        "f'{1}'",
        "'${model.other}'",
        b"1",
        np.zeros(1, np.uint8),
        "9 ** 9 ** 9",
        "(2 ** 64) ** 64 * 2",
        "[0] * 10 ** 10",
        "'%0999999999d' % 1",
        "(" * 5000,
    ],
    ids=lambda value: repr(value)[:20],
)
def test_all_else_is_refused_at_any_depth(value):
    with pytest.raises(ValueError, match=REFUSED):
        check_options({"model": {"w2v_args": [Namespace(encoder_xformers_att_config=value)]}})


def test_a_resolver_is_refused_in_any_option():
    with pytest.raises(ValueError, match=REFUSED):
        check_options({"model": {"decoder": "${oc.create:{layers: 1}}"}})


@pytest.mark.host
def test_every_option_that_the_installed_fairseq_evaluates_is_checked():
    call = re.compile(r"(?<![\w.])(?:eval|(?:\w+\.)?eval_(?:bool|str_list|str_dict))\(\s*(?:[\w.]+\.)?(\w+)")
    root = pathlib.Path(fairseq.__file__).parent
    names = set()
    for folder in ("models", "model_parallel", "modules", "tasks", "data/multilingual"):
        for file in (root / folder).rglob("*.py"):
            names.update(call.findall(file.read_text(encoding="utf-8")))
    names -= {"x", "uf", "self"}  # arguments of the parser's converters, and the method `eval`
    assert len(names) > 15
    for name in names:
        with pytest.raises(ValueError, match=f"option {name} is"):
            check_options({name: "len('a')"})


def touching(path):
    return f"[20 + 0 * len(str(open({str(path)!r}, 'w')))]"


@pytest.mark.host
def test_an_option_is_refused_before_fairseq_evaluates_it(student, teacher, tmp_path):
    path = with_options(teacher, tmp_path / "code.pt", "model", adaptive_softmax_cutoff=touching(tmp_path / "ran"))
    with pytest.raises(ValueError, match=f"--teacher .*code.pt: its option adaptive_softmax_cutoff .*{REFUSED}"):
        distillation(student.task, path)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_that_the_teachers_options_name_is_checked_too(student, data, teacher, tmp_path):
    layers = "--encoder-layers [(8,3)]*2 --decoder-layers [(8,3)]*2 --encoder-embed-dim 8 --decoder-embed-dim 8".split()
    save_teacher(tmp_path / "conv.pt", data, ["--arch", "fconv_self_att", *layers])
    distillation(student.task, tmp_path / "conv.pt")
    inner = with_options(teacher, tmp_path / "in.pt", "model", adaptive_softmax_cutoff=touching(tmp_path / "ran"))
    fusion = {"pretrained": "True", "pretrained_checkpoint": str(inner)}
    with pytest.raises(ValueError, match=REFUSED):
        distillation(student.task, with_options(tmp_path / "conv.pt", tmp_path / "out.pt", "model", **fusion))
    assert not (tmp_path / "ran").exists()


def test_a_teachers_user_dir_is_not_imported(student, teacher, tmp_path):
    package = tmp_path / "their_code"
    package.mkdir()
    (package / "__init__.py").write_text(touching(tmp_path / "ran"))
    path = tmp_path / "teacher.pt"
    with_options(teacher, path, "common", user_dir=str(package))
    distillation(student.task, with_options(path, path, "model", user_dir=str(package)))
    with pytest.raises(ValueError, match=r"architecture their_model is unknown.*give this command the --user-dir"):
        distillation(student.task, with_options(path, path, "model", _name="their_model"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.host
@pytest.mark.parametrize("kind", ["text", "cut short", "bare weights", "an object"])
def test_a_file_that_is_no_safe_checkpoint_is_refused(student, tmp_path, teacher, monkeypatch, kind):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # the default before torch 2.6
    path, state = tmp_path / "teacher.pt", load_checkpoint(teacher.parent, teacher.name)
    if kind in ("text", "cut short"):
        path.write_bytes(b"t0 1\n" if kind == "text" else teacher.read_bytes()[:2000])
    else:
        torch.save(state["model"] if kind == "bare weights" else state | {"note": pathlib.PurePosixPath("a")}, path)
    with pytest.raises(ValueError, match=r"--teacher \S*teacher.pt is not a checkpoint"):
        distillation(student.task, path)
