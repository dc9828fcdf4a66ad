"""The mechanism, on a small class and on a fork of the installed fairseq."""

import contextlib
import importlib.util
import json
import logging
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from fairseq.dataclass.configs import DistributedTrainingConfig, FairseqConfig, OptimizationConfig

from tests.support.commands import run
from tests.support.comparing import load_checkpoint
from tests.support.training import CRITERION, STOCK, train, train_arguments
from xentw import repairs
from xentw.repairs import guards, patching
from xentw.repairs.patching import Patch, Repair, State, around, swapped


@pytest.fixture
def host():
    class Host:
        calls = 0

        def step(self, first, size=1, *rest, **options):
            self.calls += 1
            return first["key"], size, rest, options

        @staticmethod
        def double(size):
            return 2 * size

    return Host


def installed(patches):
    """A repair whose patches are those that `patches()` yields."""

    def example(_):
        yield from patches()

    repair = Repair("", example)
    repair.install(None)
    return repair


def test_arguments_that_a_wrapper_does_not_name_pass_through(host):
    def larger(call, size):
        return call(size=size + 10)

    assert installed(lambda: [around(host, "step", larger), around(host, "double", larger)]).state is State.ACTIVE
    assert host().step({"key": 0}, 2, 3, new=4) == (0, 12, (3,), {"new": 4})
    assert host().step(first={"key": 0}) == (0, 11, (), {})
    assert host().double(1) == host.double(size=1) == 22


@pytest.mark.parametrize(("name", "cause"), [("step", "no parameter 'batch'"), ("absent", "absent")])
def test_a_repair_that_does_not_fit_is_skipped_whole(host, caplog, name, cause):
    def patches():
        yield Patch(host, "calls", 5)
        yield around(host, name, lambda call, batch: None)

    caplog.set_level(logging.INFO)
    repair = installed(patches)
    assert repair.state is State.MISFIT
    assert cause in repair.cause
    assert "skips its repair example" in caplog.text
    assert host.calls == 0


@pytest.mark.parametrize("error", [TypeError, AttributeError, KeyError, ImportError])
@pytest.mark.parametrize("calls_first", [False, True])
def test_an_error_in_a_wrapper_is_raised_and_the_repair_stays_on(host, error, calls_first):
    def once_wrong(call, size):
        if calls_first:
            call()
        if size == 1:
            raise error("ours")
        return "repaired"

    repair = installed(lambda: [around(host, "double", once_wrong)])
    with pytest.raises(error, match="ours"):
        host.double(1)
    assert host.double(2) == "repaired"
    assert repair.state is State.ACTIVE


def test_a_repair_waits_for_its_own_module_and_then_for_its_target(monkeypatch, host):
    waiting = {}
    monkeypatch.setattr(patching, "REPAIRS", {})
    monkeypatch.setattr(patching, "_after_import", waiting.__setitem__)

    @patching.repair("target")
    def example(module):
        yield Patch(module, "calls", 5)

    assert list(waiting) == [__name__]
    waiting[__name__](None)
    assert host.calls == 0
    waiting["target"](host)
    assert host.calls == 5


@pytest.mark.parametrize(("skipped", "expected"), [("", [1]), ("All", []), ("other, an-example", [])])
def test_a_step_is_skipped_by_its_name(monkeypatch, skipped, expected):
    monkeypatch.setattr(patching, "REPAIRS", {})
    monkeypatch.setattr(patching, "_after_import", lambda name, callback: callback(None))
    monkeypatch.setenv("XENTW_SKIP_REPAIRS", skipped)

    @patching.step
    def an_example(calls):
        calls.append(1)

    calls = []
    an_example(calls)
    assert calls == expected


def test_a_change_is_logged_once_with_the_way_to_turn_it_off(caplog):
    caplog.set_level(logging.INFO)
    repair = installed(list)
    repair.announce("a batch is kept")
    repair.announce("a batch is kept")
    assert caplog.messages == ["repairing fairseq: a batch is kept (XENTW_SKIP_REPAIRS=example turns this off)"]


def test_a_swap_is_undone_after_an_error(host):
    module, instance = SimpleNamespace(value=1), host()
    with pytest.raises(ZeroDivisionError), swapped(module, "value", 0), swapped(instance, "step", 1):
        instance.step / module.value
    assert (vars(module), vars(instance)) == ({"value": 1}, {})


# A keyword that the callers pass, on each function that a plain run's repairs wrap; and one that no longer fits.
EDITS = {
    "trainer.py": {
        "def state_dict(self)": "def state_dict(self, *, whole)",
        "self.state_dict()": "self.state_dict(whole=True)",
        "quantizer=None)": "quantizer=None, profiler=None)",
        "def train_step(self, samples, ": "def train_step(self, samples, tag=None, ",
        "reset_meters=False,": "reset_meters=False, *, strict,",
        "filename, load_on_all_ranks=load_on_all_ranks": "filename, load_on_all_ranks=load_on_all_ranks, mmap=False",
    },
    "checkpoint_utils.py": {
        "reset_meters=reset_meters,": "reset_meters=reset_meters, strict=True,",
        "load_on_all_ranks=False)": "load_on_all_ranks=False, mmap=True)",
        "cp, overwrite=True": "cp, overwrite=True, retries=3",
    },
    "file_io.py": {"def copy(src_path: str, dst_path: str, ": "def copy(src_path, dst_path, retries=0, "},
    "nan_detector.py": {"exc_type, exc_value, exc_traceback": "*error"},
}
# Several commands in one process, because starting one costs more than training.
SCRIPT = """
import json, sys
from fairseq_cli.train import cli_main
from xentw.cli import doctor
from xentw.repairs import patching
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        cli_main()
    except RuntimeError as error:
        print("stopped:", error)
doctor.import_targets()
print("states:", json.dumps({name: repair.state.name for name, repair in patching.REPAIRS.items()}))
"""


def train_and_describe(commands, **options):
    result = run("python", "-c", SCRIPT, json.dumps([list(map(str, command)) for command in commands]), **options)
    return result, json.loads(re.search("^states: (.*)", result.output, re.MULTILINE)[1])


def copy_fairseq(folder, edits):
    folder.mkdir()
    for entry in Path(importlib.util.find_spec("fairseq").origin).parent.iterdir():
        if entry.name in edits:
            source = entry.read_text(encoding="utf-8")
            for old, new in edits[entry.name].items():
                assert old in source
                source = source.replace(old, new)
            (folder / entry.name).write_text(source, encoding="utf-8")
        elif entry.name != "__pycache__":
            (folder / entry.name).symlink_to(entry)


@pytest.mark.slow
def test_a_fork_with_changed_signatures_trains_saves_and_resumes(data, tmp_path):
    copy_fairseq(tmp_path / "fairseq", EDITS)
    runs = [(STOCK, "stock", 1), (STOCK, "stock", 2), (CRITERION, "ours", 1), (CRITERION, "ours", 2)]
    commands = [train_arguments(data, folder, "--max-update", last, criterion=name) for name, folder, last in runs]
    result, states = train_and_describe(commands, cwd=tmp_path)

    assert result.series("num_updates") == [1, 2, 1, 2]
    assert load_checkpoint(tmp_path / "ours")["extra_state"]["xentw"]["weights_digest"] is not None
    assert [name for name, state in states.items() if state not in ("ACTIVE", "NOT_NEEDED")] == ["nan_detector"]
    assert states["nan_detector"] == "MISFIT"
    assert result.output.count("xentw skips its repair nan_detector") == 1


@pytest.mark.parametrize(("update_freq", "world_size", "stops"), [(2, 2, True), (1, 2, False), (2, 1, False)])
def test_a_misfit_stops_only_the_runs_that_rely_on_it(monkeypatch, update_freq, world_size, stops):
    cfg = FairseqConfig()
    cfg.optimization = OptimizationConfig(update_freq=[update_freq])
    cfg.distributed_training = DistributedTrainingConfig(distributed_world_size=world_size)
    monkeypatch.setattr(repairs.REPAIRS["dummy_batch"], "state", State.MISFIT)
    monkeypatch.setenv("XENTW_SKIP_REPAIRS", "pytorch_ddp")
    with pytest.raises(RuntimeError, match=r"=dummy_batch,pytorch_ddp$") if stops else contextlib.nullcontext():
        guards.check_fit(cfg)


def test_a_run_that_relies_on_a_misfit_stops(data, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/__init__.py").write_text(
        "from xentw.repairs import patching\n"
        "@patching.repair('fairseq', protects=patching.every_run)\n"
        "def example(module): yield patching.around(module, 'absent', print)\n"
    )
    result = train(data, tmp_path, "--max-update", 1, "--user-dir", tmp_path / "own", check=False)
    assert "set XENTW_SKIP_REPAIRS=example" in result.output
    assert not result.records("train_inner")


def test_an_unknown_name_stops_before_the_first_update(data, tmp_path):
    result = train(data, tmp_path, "--max-update", 1, env={"XENTW_SKIP_REPAIRS": "last_batches"}, check=False)
    assert result.returncode != 0
    assert re.search("there is no repair 'last_batches'.* last_batch,", result.output)
    assert not result.records("train_inner")


@pytest.mark.slow
def test_all_skips_every_repair_and_keeps_the_features(data, tmp_path):
    command = train_arguments(data, tmp_path, "--max-update", 1, "--user-dir", "xentw")
    result, states = train_and_describe([command], cwd=tmp_path, env={"XENTW_SKIP_REPAIRS": "all"})
    assert result.series("num_updates") == [1]
    kept = {name for name, state in states.items() if state != "SKIPPED"}
    assert kept == {name for name, repair in repairs.REPAIRS.items() if repair.is_feature}
