"""`xentw to-stock`."""

import dataclasses
import json
import resource
import shutil
import signal
from argparse import Namespace
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
import torch
from fairseq.criterions import CRITERION_DATACLASS_REGISTRY, CRITERION_REGISTRY

from tests.support.commands import run
from tests.support.comparing import load_checkpoint
from tests.support.ranks import call_in_fork
from tests.support.released_runs import released_checkpoint
from tests.support.training import STOCK, train, train_arguments
from xentw.checkpoints.stock import convert_file
from xentw.cli.main import main

RELEASED = released_checkpoint("v1", "weighted")
ALONE = """
import json, sys
sys.modules["xentw"] = None
from fairseq_cli import train, validate
for command, arguments in zip((validate, train), json.loads(sys.argv[1])):
    sys.argv[1:] = arguments
    command.cli_main()
"""


@pytest.mark.slow
def test_fairseq_alone_validates_and_resumes_the_copy(data, tmp_path, capsys):
    data = shutil.copytree(data, tmp_path / "data")
    (data / "train.weights").write_text("2\n" * 64)
    ours = "--task translation_w --data-weights weights --class-weight-scheme inverse --label-smoothing 0.1".split()
    ours += ["--report-frequency-bands", "--report-median-ppl", "--eval-bleu", "--eval-bleu-args"]
    trained = train(data, tmp_path, *ours, '{"beam": 1, "max_len_b": 2}', "--max-update", 3)
    source, copy = tmp_path / "checkpoint_last.pt", tmp_path / "stock/checkpoint_last.pt"
    content = source.read_bytes()
    assert main(["to-stock", str(source), str(copy)]) == 0
    printed = capsys.readouterr().out
    assert f"--task translation --criterion {STOCK} --best-checkpoint-metric nll_loss" in printed
    assert source.read_bytes() == content
    before, after = load_checkpoint(tmp_path), load_checkpoint(copy.parent)
    torch.testing.assert_close(after["model"], before["model"], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(after["last_optimizer_state"], before["last_optimizer_state"], rtol=0, atol=0)

    validation = [data, "--path", copy, *"--task translation --cpu --batch-size 12 --log-format json".split()]
    validation += ["--num-workers", 0, "--required-batch-size-multiple", 1]
    commands = [validation, train_arguments(data, copy.parent, "--max-update", 4, criterion=STOCK)]
    arguments = json.dumps([list(map(str, command)) for command in commands])
    alone = run("python", "-c", ALONE, arguments, env={"XENTW_AUTOLOAD": 0})
    nll = alone.series("valid_nll_loss", "valid")[0]
    assert [nll] == pytest.approx(trained.series("valid_nll_loss", "valid"), abs=0.0011)
    assert alone.series("num_updates") == [4]


def converted(tmp_path, change):
    state = load_checkpoint(RELEASED.parent, RELEASED.name)
    change(state)
    torch.save(state, tmp_path / "in.pt")
    return main(["to-stock", str(tmp_path / "in.pt"), str(tmp_path / "checkpoint_last.pt")])


@pytest.mark.parametrize("name", [name for name in CRITERION_REGISTRY if "xent_w" in name])
def test_every_criterion_has_a_stock_form(tmp_path, name):
    def as_of_that_criterion(state):
        state["cfg"]["criterion"] = dataclasses.asdict(CRITERION_DATACLASS_REGISTRY[name]()) | {"_name": name}
        state["optimizer_history"][-1]["criterion_name"] = CRITERION_REGISTRY[name].__name__

    assert converted(tmp_path, as_of_that_criterion) == 0
    state = load_checkpoint(tmp_path)
    criterion = state["cfg"]["criterion"]
    stock = CRITERION_REGISTRY[criterion["_name"]]
    assert stock.__module__.startswith("fairseq.")
    assert all((word in name) == (word in criterion["_name"]) for word in ("alignment", "sentence", "ctc"))
    assert state["optimizer_history"][-1]["criterion_name"] == stock.__name__
    assert criterion.keys() == dataclasses.asdict(CRITERION_DATACLASS_REGISTRY[criterion["_name"]]()).keys()
    assert "${" not in repr(criterion)


def test_the_main_criterion_with_a_ctc_head_becomes_stocks_with_one(tmp_path):
    assert converted(tmp_path, lambda state: state["cfg"]["criterion"].update(ctc_weight=0.3)) == 0
    criterion = load_checkpoint(tmp_path)["cfg"]["criterion"]
    assert (criterion["_name"], criterion["ctc_weight"]) == (f"{STOCK}_with_ctc", 0.3)


def test_another_model_keeps_its_namespace_and_masked_lm_gets_its_criterion(tmp_path, capsys):
    def as_of_roberta(state):
        state["cfg"]["model"]._name, state["cfg"]["task"]["_name"] = "roberta_base", "masked_lm"

    assert converted(tmp_path, as_of_roberta) == 0
    cfg = load_checkpoint(tmp_path)["cfg"]
    assert cfg["criterion"] == {"_name": "masked_lm", "tpu": False}
    assert isinstance(cfg["model"], Namespace)
    assert "add_safe_globals" in capsys.readouterr().out


def test_a_weighted_best_score_is_dropped(tmp_path, capsys):
    assert converted(tmp_path, lambda state: None) == 0
    assert "best score is dropped" in capsys.readouterr().out
    assert "best" not in load_checkpoint(tmp_path)["extra_state"]


def convert_within(size, destination, on_reaching_it):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, on_reaching_it)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    convert_file(RELEASED, destination)


def test_a_full_disk_or_a_kill_leaves_no_stump_and_the_next_try_works(tmp_path):
    destination = tmp_path / "stock.pt"
    for on_reaching_it, error in ((signal.SIG_IGN, OSError), (signal.SIG_DFL, BrokenProcessPool)):
        with pytest.raises(error):
            call_in_fork(convert_within, 10_000, destination, on_reaching_it)
        assert not destination.exists()
    assert main(["to-stock", str(RELEASED), str(destination)]) == 0


def test_a_score_that_still_compares_is_kept(tmp_path):
    assert converted(tmp_path, lambda state: state["cfg"]["checkpoint"].update(best_checkpoint_metric="nll_loss")) == 0
    assert load_checkpoint(tmp_path)["extra_state"]["best"] > 0


def test_nothing_is_overwritten_and_bad_input_writes_nothing(tmp_path, capsys):
    assert main(["to-stock", str(RELEASED), str(tmp_path / "stock.pt")]) == 0
    (tmp_path / "cut.pt").write_bytes(RELEASED.read_bytes()[:5000])
    (tmp_path / "empty.pt").touch()
    (tmp_path / "text.pt").write_text("hello")
    torch.save({"cfg": Path("an object")}, tmp_path / "unsafe.pt")
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt")
    files = {file: file.read_bytes() for file in tmp_path.iterdir()}
    cases = [(name, "new.pt", "loads safely") for name in ("cut.pt", "empty.pt", "text.pt", "unsafe.pt")]
    cases += [("weights.pt", "new.pt", "not a checkpoint of"), ("absent.pt", "new.pt", "No such file")]
    cases += [("stock.pt", "new.pt", "as it is"), (RELEASED, "stock.pt", "exists"), ("stock.pt", "stock.pt", "exists")]
    for source, destination, message in cases:
        assert main(["to-stock", str(tmp_path / source), str(tmp_path / destination)]) == 1
        assert message in capsys.readouterr().err
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == files
