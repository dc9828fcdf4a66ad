"""The mechanism, on a small class and on a fork of the installed fairseq."""

import importlib.util
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.commands import run
from tests.support.comparing import load_checkpoint
from tests.support.training import CRITERION, STOCK, train_arguments
from xentw import repairs
from xentw.repairs.patching import Patch, Repair, around, swapped


def test_the_manual_lists_every_repair():
    import xentw.plugin  # noqa: F401

    page = (Path(__file__).parents[2] / "docs/repairs.md").read_text(encoding="utf-8")
    assert sorted(re.findall(r"^\| `([a-z_]+)` \|", page, re.MULTILINE)) == sorted(repairs.REPAIRS)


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


def installed(*patches):
    def example(_):
        yield from patches

    repair = Repair("", example, is_feature=False, parts=())
    repair.install(None)
    return repair


def test_arguments_that_a_wrapper_does_not_name_pass_through(host):
    def larger(call, size):
        return call(size=size + 10)

    assert installed(around(host, "step", larger), around(host, "double", larger)).state == "active"
    assert host().step({"key": 0}, 2, 3, new=4) == (0, 12, (3,), {"new": 4})
    assert host().step(first={"key": 0}) == (0, 11, (), {})
    assert host().double(1) == host.double(size=1) == 22


@pytest.mark.parametrize(("name", "cause"), [("step", "no parameter 'batch'"), ("absent", "absent")])
def test_a_repair_that_does_not_fit_is_skipped_whole(host, caplog, name, cause):
    repair = installed(Patch(host, "calls", 5), around(host, name, lambda call, batch: None))
    assert repair.state.startswith("skipped: does not fit")
    assert cause in repair.state
    assert "skips its repair example" in caplog.text
    assert host.calls == 0


@pytest.mark.parametrize("wrapper", [lambda call, self: self.renamed, lambda call: call().renamed])
def test_a_misfit_that_shows_only_in_a_call_costs_the_repair_and_not_the_run(host, caplog, wrapper):
    repair = installed(around(host, "step", wrapper), around(host, "double", lambda call: 0))
    instance = host()
    assert (instance.step({"key": 7})[0], instance.step({"key": 8})[0], instance.calls) == (7, 8, 2)
    assert host.double(1) == 2
    assert "renamed" in repair.state
    assert len(caplog.records) == 1


def test_the_originals_own_error_is_raised_once_and_is_no_misfit(host):
    repair, instance = installed(around(host, "step", lambda call: call())), host()
    with pytest.raises(KeyError):
        instance.step({})
    assert (repair.state, instance.calls) == ("active", 1)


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
from xentw import repairs
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    cli_main()
print("states:", json.dumps({name: state for name, (state, _) in repairs.describe().items()}))
"""


def train_and_describe(commands, **options):
    result = run("python", "-c", SCRIPT, json.dumps([list(map(str, command)) for command in commands]), **options)
    return result, json.loads(re.search("^states: (.*)", result.output, re.MULTILINE)[1])


@pytest.mark.host
def test_a_fork_with_changed_signatures_trains_saves_and_resumes(data, tmp_path):
    (tmp_path / "fairseq").mkdir()
    for entry in Path(importlib.util.find_spec("fairseq").origin).parent.iterdir():
        if entry.name in EDITS:
            source = entry.read_text(encoding="utf-8")
            for old, new in EDITS[entry.name].items():
                assert old in source
                source = source.replace(old, new)
            (tmp_path / "fairseq" / entry.name).write_text(source, encoding="utf-8")
        elif entry.name != "__pycache__":
            (tmp_path / "fairseq" / entry.name).symlink_to(entry)
    runs = [(STOCK, "stock", 1), (STOCK, "stock", 2), (CRITERION, "ours", 1), (CRITERION, "ours", 2)]
    commands = [train_arguments(data, folder, "--max-update", last, criterion=name) for name, folder, last in runs]
    result, states = train_and_describe(commands, cwd=tmp_path)

    assert result.series("num_updates") == [1, 2, 1, 2]
    assert "xentw_weights_digest" in load_checkpoint(tmp_path / "ours")["extra_state"]
    assert "xentw_weights_digest" not in load_checkpoint(tmp_path / "stock")["extra_state"]
    assert [name for name, state in states.items() if state not in ("active", "not needed")] == ["nan_detector"]
    assert states["nan_detector"].startswith("skipped: does not fit")
    assert result.output.count("xentw skips its repair nan_detector") == 1


@pytest.mark.slow
@pytest.mark.parametrize("skip", ["all,typo", "Dummy-Batch, weights_digest,typo"])
def test_skipped_repairs_leave_the_criterions(data, tmp_path, skip):
    command = train_arguments(data, tmp_path, "--max-update", 1, "--user-dir", "xentw")
    result, states = train_and_describe([command], cwd=tmp_path, env={"XENTW_SKIP_REPAIRS": skip})
    assert result.series("num_updates") == [1]
    skipped = {name for name, state in states.items() if state == "skipped: XENTW_SKIP_REPAIRS"}
    features = {"resuming", "trainer_tracking", "user_dir", "task_check", "xla_logs"}
    assert skipped == (states.keys() - features if skip.startswith("all") else {"dummy_batch"})
    assert re.findall("there is no repair '(.*?)'", result.output) == ["typo"]
