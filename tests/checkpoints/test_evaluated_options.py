"""Nothing that a checkpoint's options hold is run."""

import ast
import pathlib
from argparse import Namespace

import fairseq
import numpy as np
import pytest
import torch
from fairseq import checkpoint_utils

from tests.support.commands import run
from tests.support.released_runs import released_checkpoint
from tests.support.training import STOCK, train
from xentw.checkpoints.evaluated_options import check_options
from xentw.checkpoints.loading import read_checkpoint, read_plain

REFUSED = "which fairseq would run as Python"


@pytest.mark.parametrize(
    "value",
    [
        "20,40",
        " [(512, 3)] * 9 + [(2 ** 10, 3)] * 4",
        "True",
        "{'name': 'linformer', 'k': -2 * 8}",
        "",
        "models/bert-base.pt",
        "/models/bert.pt",
        6,
        None,
        [1, 2],
    ],
)
def test_literals_arithmetic_and_words_pass(value):
    check_options({"model": Namespace(decoder_layers=value, save_dir="runs (old)", tpu="${common.tpu}")})


@pytest.mark.parametrize(
    "value",
    [
        "len('a')",
        " \tlen('a')",
        "\n# a comment\nlen('a')",
        "(a := 1)",
        "sys.modules['os']",
        "().__class__",
        "[x for x in (1,)]",
        "f'{1}'",
        "'${model.other}'",
        b"1",
        np.zeros(1, np.uint8),
        "9 ** 9 ** 9",
        "(2 ** 64) ** 64 * 2",
        "1+" * 10_000 + "1",
    ],
    ids=lambda value: repr(value)[:20],
)
def test_all_else_is_refused_at_any_depth(value):
    with pytest.raises(ValueError, match=REFUSED):
        check_options({"model": {"w2v_args": [Namespace(encoder_xformers_att_config=value)]}})


def test_a_resolver_is_refused_in_any_option():
    with pytest.raises(ValueError, match=REFUSED):
        check_options({"model": {"decoder": "${oc.create:{layers: 1}}"}})


@pytest.mark.slow
@pytest.mark.host
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_every_option_that_the_installed_fairseq_evaluates_is_checked():
    root = pathlib.Path(fairseq.__file__).parent
    sources = [file.read_text(encoding="utf-8") for file in root.rglob("*.py") if "examples" not in file.parts]
    names = set()
    for tree in (ast.parse(source) for source in sources if "eval" in source):
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args):
            function = ast.unparse(call.func).removeprefix("utils.").removeprefix("options.")
            if function in ("eval", "eval_bool", "eval_str_list", "eval_str_dict"):
                names.add(ast.unparse(call.args[0]).rpartition(".")[-1].rpartition("['")[-1].removesuffix("']"))
    names -= {"x", "uf", "strip()"}  # arguments of the parser's converters, and a line of a manifest
    assert len(names) > 25
    for name in names:
        with pytest.raises(ValueError, match=f"option {name} is"):
            check_options({name: "len('a')"})


def test_generating_from_a_checkpoint_with_code_in_its_layers_runs_none(data, tmp_path):
    layers = "--encoder-layers [(8,3)]*2 --decoder-layers [(8,3)] --encoder-embed-dim 8 --decoder-embed-dim 8".split()
    train(
        data, tmp_path, "--max-update", 1, "--disable-validation", model=["--arch", "fconv", *layers], criterion=STOCK
    )
    path = tmp_path / "checkpoint_last.pt"
    state = read_plain(path)
    state["cfg"]["model"].decoder_layers = f"open({str(tmp_path / 'ran')!r}, 'w').close() or [(8, 3)]"
    torch.save(state, path)
    result = run("fairseq-generate", data, "--path", path, "--cpu", check=False)
    assert f"{path}: its option decoder_layers is" in result.output
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("read", [read_plain, read_checkpoint, checkpoint_utils.load_checkpoint_to_cpu])
@pytest.mark.parametrize("part", ["cfg", "args"])
def test_every_reader_refuses_it(tmp_path, read, part):
    state = read_plain(released_checkpoint("v3", "plain"))
    options = state["cfg"]["model"]
    options.adaptive_softmax_cutoff = "len('a')"
    torch.save(state | {"cfg": None, part: options if part == "args" else state["cfg"]}, tmp_path / "c.pt")
    with pytest.raises(ValueError, match=REFUSED):
        read(str(tmp_path / "c.pt"))
