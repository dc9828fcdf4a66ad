"""The benchmarks compare like with like, and the pages show what they measured."""

import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.support.commands import run

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    monkeypatch.syspath_prepend(ROOT / "scripts/gpu")
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    return importlib.import_module


def test_the_pages_match_the_results(script):
    for path, text in script("publish").published(ROOT).items():
        assert path.read_text(encoding="utf-8") == text, "run scripts/benchmarks/publish.py"


def test_results_become_tables_and_a_chart(script, tmp_path, monkeypatch):
    results, output = script("results"), tmp_path / "docs/benchmarks/library.json"
    monkeypatch.setattr("sys.argv", ["/some/where/library.py", "loss", "--output", str(output)])

    def save(key, seconds):
        rows = [{"name": name, "seconds": value, "mib": 100 * value} for name, value in seconds.items()]
        results.save(output, key, rows, hardware="an abacus", torch="2.4")

    save("loss 4096x32768", {"stock": 9, "xentw": 9})  # replaced by the next
    save("loss 4096x32768", {"stock": 2, "xentw": 0.5, "limit: a copy": 0.4})
    save("sizes 32x28", {"peer": 0.00003, "xentw": 0.00002})
    save("fused 8x9x4", {"stock": 4} | dict.fromkeys(script("publish").GAINS, 2) | {"xentw": 1})
    save("jsd 8x9x4", {"plain torch": 6, "`torch.compile`": 3, "xentw": 2, "limit: 4 bare matmuls": 1})
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")
    save("loss 4096x32768", {"stock": 8, "xentw": 0.5})
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE")
    rows = [{"name": "a peer", "failure": "Error: a | b\n<c>"}, {"name": "xentw", "seconds": 2, "error": 0.004}]
    results.save(output.with_name("gpu.json"), "peers", [*rows, {"name": "xentw, 64 samples", "seconds": 1}])
    results.save(
        output.with_name("gpu.json"), "tests", [{"name": "passed", "n": 7}], columns={"name": "", "n": "tests"}
    )
    markers = ["table library: loss 4096x32768", "sizes library: sizes", "table library: other", "headline", "all gpu"]
    markers += ["gains", "objectives", "hardware"]
    readme = tmp_path / "README.md"
    readme.write_text("".join(f"prose\n<!-- {marker} -->\nstale\n<!-- end -->\n" for marker in markers))

    texts = script("publish").published(tmp_path)
    assert {
        "| xentw | 500 | 4.00 | 16.00 | 50 |",
        "| 8 x 9 x 4 | 4000 | 2.00 | 2.00 | 4.00 | 2.00 | 2.00 | 2.00 | 2.00 | 400 and 100 |",
        "| the same, Jensen-Shannon | 6000 | 2.00 | 3.00 | 6.00 | 600 and 200 |",
        "From `python scripts/benchmarks/library.py loss` and"
        " `THP_MEM_ALLOC_ENABLE=0 python scripts/benchmarks/library.py loss`.",
        "Measured on an abacus, with torch 2.4.",
        "| 32 x 28 | 0.03 | 1.50 |",
        "Not measured.",
        r"| a peer |  |  |  | Error: a \| b \<c> |",
        "| xentw | 2000 | 1.00 | 0.40% |  |",
        "| xentw, 64 samples | 1000 | 2.00 |  |  |",
        "| passed | 7 |",
        "| the loss, 4096 rows x 32768 classes | 4.0 times (16.0 without huge pages) | 200 and 50 MiB |",
    } <= set(texts[readme].splitlines())
    assert texts[readme].count("prose") == len(markers)
    assert "stale" not in texts[readme]
    script("publish").draw_chart(tmp_path)
    assert ">4.0x<" in (tmp_path / "docs/speed.svg").read_text()


def test_slow_steps_take_turns_and_are_called_no_more_than_needed(script, monkeypatch):
    calls, clock = [], [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr("gc.collect", lambda: None)

    def step(name, *durations):
        durations = iter(durations)
        return lambda: (calls.append(name), clock.append(clock.pop() + next(durations)))

    steps = {"compiles": step("c", 60, 5), "ours": step("o", 4, 9, 3), "limit": step("l", 2, 2, 2)}
    rows = script("measuring").measure(steps, CPU, 3, ready=["ours", "limit"], once=["compiles"])
    assert "".join(calls) == "c" + "col" + "ol" + "ol"
    assert [row["seconds"] for row in rows] == [5, 3, 2]  # the least of each


def test_a_step_that_fails_gets_a_row_and_no_further_turn(script):
    calls = []

    def greedy():
        calls.append("greedy")
        raise torch.cuda.OutOfMemoryError

    rows = script("measuring").measure({"greedy": greedy, "sound": list}, CPU, 2, announce=lambda name: None)
    assert rows[0] == {"name": "greedy", "failure": "out of memory"}
    assert rows[1]["rounds"] == 2
    assert calls == ["greedy"]


def build(script, case, shape, **changes):
    torch.manual_seed(0)
    setting = script("problems").Setting(shape=shape, dtype=torch.float32, device=CPU, **changes)
    return script("running").CASES[case](setting)


def test_the_command_knows_every_case(script):
    assert list(script("library").SHAPES) == list(script("running").CASES)


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        ("sizes", (32, 28)),
        ("images", (2, 5, 3, 4)),
        *((case, (32, 28, 8)) for case in ("capped", "focal_and_z_loss", "token_scores")),
        *((case, (32, 28, 8)) for case in ("distillation", "jsd", "saved_teacher", "rdrop")),
    ],
)
def test_the_baseline_computes_the_same_gradients(script, case, shape):
    steps = build(script, case, shape, zipf=True, backend="lean").steps
    baseline = next(iter(steps.values()))
    torch.testing.assert_close(steps["xentw"](), baseline())


def test_zipf_classes_are_as_common_in_the_head_as_among_the_targets(script):
    problems = script("problems")
    setting = problems.Setting(shape=(4000, 200, 16), dtype=torch.float32, device=CPU, zipf=True, ignored=0)
    torch.manual_seed(0)
    head, labels = problems.Head(setting, spread=0.1), problems.Labels(setting, [4000], 200)
    for shares in (labels.target.bincount() / 4000, head.kept_log_softmax(labels).exp().mean(0)):
        assert (shares[2] / shares[[3, 5]]).tolist() == pytest.approx([2, 4], rel=0.2)


def test_the_error_of_a_gradient_tells_exact_from_sampled_and_from_wrong(script):
    case = build(script, "peers", (300, 320, 8))
    for name in ("plain torch", "xentw, not fused", "xentw", "xentw, `recompute=True`"):
        assert case.error_of(case.steps[name]()) < 1e-5
    assert 1e-3 < case.error_of(case.steps["xentw, 64 samples"]()) < 0.5
    of_hidden, of_weight = case.steps["xentw"]()
    assert case.error_of([of_hidden, 2 * of_weight]) == pytest.approx(1)
    assert case.error_of([2 * of_hidden, of_weight]) == pytest.approx(1)


@pytest.mark.slow
def test_the_benchmark_runs(tmp_path):
    output = tmp_path / "library.json"
    options = ["--shape", "16x40x8", "--skip", "compile", "--rounds", 1, "--output", output]
    run("python", ROOT / "scripts/benchmarks/library.py", "fused", "sampled_flat", "sampled_confident", *options)
    tables = json.loads(output.read_text())["tables"]
    assert {key: [row["name"] for row in table["rows"] if row["seconds"] > 0] for key, table in tables.items()} == {
        "fused 16x40x8": [
            "stock fairseq",
            "xentw, not fused",
            "xentw",
            "xentw, `recompute=True`",
            "xentw, 64 samples",
            "limit: 3 bare matmuls",
            "limit: one bare matmul",
        ],
        "sampled_flat 16x40x8": ["xentw", "xentw, 64 samples", "limit: one bare matmul"],
        "sampled_confident 16x40x8": ["xentw", "xentw, 64 samples", "limit: one bare matmul"],
    }


# The third stands in for an illegal access, which a test may not notice, and after which every CUDA call fails.
AWKWARD_TESTS = """
import os, sys, time, types
def test_hangs(): time.sleep(600)
def test_crashes(): os._exit(3)
def test_spoils_the_device():
    def synchronize(): raise RuntimeError("CUDA error: an illegal memory access")
    sys.modules["torch"] = types.SimpleNamespace(
        cuda=types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    )
def test_fails(): assert 1 == 2
def test_one(): assert "torch" not in sys.modules
def test_two(): assert "torch" not in sys.modules
def test_three(): assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_a_gpu_test_that_hangs_or_spoils_its_process_fails_and_the_others_run(script, tmp_path, monkeypatch):
    (tmp_path / "test_awkward.py").write_text(AWKWARD_TESTS)
    (tmp_path / "test_broken.py").write_text("import no_such_package")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(script("testing"), "LONGEST_TEST", 10)
    deadline = time.time() + 300
    report = script("testing").run_tests(tmp_path, ["."], processes=1, last_start=deadline, deadline=deadline)
    assert +report.counts == {"passed": 3, "failed": 5}
    assert set(script("summary").faults(report, {})) == {
        "test_awkward.py::test_hangs: It hung for 10 seconds.",
        "test_awkward.py::test_crashes: Its process ended with 3.",
        "test_awkward.py::test_spoils_the_device: CUDA error: an illegal memory access",
        "test_awkward.py::test_fails: assert 1 == 2",
        "test_broken.py: ModuleNotFoundError: No module named 'no_such_package'",
    }


def test_the_summary_of_a_gpu_run_ends_with_what_went_wrong(script):
    Job, summary = script("benchmarking").Job, script("summary").summary
    plain = {"name": "plain torch", "seconds": 0.002, "host_seconds": 0.0003}
    results = {
        Job("jsd", "1x2x3"): [plain, {"name": "xentw", "seconds": 0.001, "host_seconds": 0.0005, "error": 0.004}],
        Job("jsd", "4x5x6"): [plain, {"name": "xentw", "seconds": 0.004, "error": float("nan")}],
        Job("peers", "1x2x3"): [{"name": "Liger", "failure": "it crashed"}, {"name": "xentw", "failure": "Error"}],
    }
    lines = summary(None, [*results, Job("loss", "7x8")], results).splitlines()
    assert "| jsd, bfloat16: xentw | 1 (0.5) 2.00x | 4 0.50x |" in lines
    assert [line for line in lines if line.startswith("- ")] == [
        "- jsd 4x5x6, bfloat16, 10% ignored",
        "- loss 7x8, bfloat16, 10% ignored",
        "- jsd 4x5x6, bfloat16, 10% ignored: xentw: its gradient is nan% off",
        "- peers 1x2x3, bfloat16, 10% ignored: xentw: Error",
    ]


NOT_ON_A_GPU_MACHINE = "numba llvmlite fairseq hydra omegaconf transformers trl matplotlib hypothesis onnx onnxscript"
# Stands in for Cut Cross-Entropy: it takes the process down in float16, and elsewhere has no memory or no kernel.
AWKWARD_PEER = """
import os, torch
def linear_cross_entropy(hidden, weight, target, *, reduction, impl):
    if impl == "cce":
        raise torch.cuda.OutOfMemoryError
    if weight.dtype == torch.float16:
        os._exit(1)
    raise NotImplementedError("no kernel")
"""


@pytest.mark.slow
def test_the_gpu_script_rehearses_with_only_torch_triton_and_pytest_beside_an_awkward_peer(tmp_path):
    hide = f"import sys\nsys.modules.update(dict.fromkeys({NOT_ON_A_GPU_MACHINE.split()}))\n"
    (tmp_path / "sitecustomize.py").write_text(hide)
    (tmp_path / "cut_cross_entropy.py").write_text(AWKWARD_PEER)
    output = tmp_path / "gpu.json"
    environment = {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [ROOT / "scripts/test-gpu", "--rehearse", "--minutes", "30", "--output", output]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
    assert done.stdout.endswith("Tests: 12 passed\n\nNothing failed.\n"), done.stdout[-6000:] + done.stderr
    assert done.returncode == 0

    tables = json.loads(output.read_text())["tables"]
    assert tables.pop("tests")["rows"] == [{"name": "passed", "tests": 12}]
    assert len(tables) == 14
    failures = set()
    for key, table in tables.items():
        rows = {row["name"]: row for row in table["rows"]}
        assert rows["xentw"]["host_seconds"] > 0, key
        assert "error" in rows["xentw"] or key.startswith(("loss", "sizes"))
        failures |= {(name, row["failure"]) for name, row in rows.items() if "failure" in row}
    assert failures == {
        ("Cut Cross-Entropy", "out of memory"),
        ("Cut Cross-Entropy, exact", "it crashed"),
        ("Cut Cross-Entropy, exact", "NotImplementedError: no kernel"),
    }
