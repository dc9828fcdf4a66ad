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
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")
    save("loss 4096x32768", {"stock": 8, "xentw": 0.5})
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE")
    rows = [{"name": "a peer", "failure": "Error: a | b\n<c>"}, {"name": "xentw", "seconds": 2, "error": 0.004}]
    results.save(output.with_name("gpu.json"), "peers", [*rows, {"name": "xentw, 64 samples", "seconds": 1}])
    results.save(
        output.with_name("gpu.json"), "tests", [{"name": "passed", "n": 7}], columns={"name": "", "n": "tests"}
    )
    markers = ["table library: loss 4096x32768", "sizes library: sizes", "table library: other", "headline", "all gpu"]
    readme = tmp_path / "README.md"
    readme.write_text("".join(f"prose\n<!-- {marker} -->\nstale\n<!-- end -->\n" for marker in markers))

    texts = script("publish").published(tmp_path)
    assert {
        "| xentw | 500 | 4.00 | 16.00 | 50 |",
        "xentw takes 1.25 times as long as the limit.",
        "From `python scripts/benchmarks/library.py loss` and"
        " `THP_MEM_ALLOC_ENABLE=0 python scripts/benchmarks/library.py loss`,"
        " on an abacus, with torch 2.4.",
        "| 32 x 28 | 0.03 | 1.50 |",
        "Not measured.",
        r"| a peer |  |  |  | Error: a \| b \<c> |",
        "| xentw | 2000 | 1.00 | 0.40% |  |",
        "| xentw, 64 samples | 1000 | 2.00 |  |  |",
        "| passed | 7 |",
        "| the loss, 4096 rows x 32768 classes | 4.0 times (16.0 without huge pages) | 200 and 50 MiB |",
    } <= set(texts[readme].splitlines())
    assert texts[readme].count("prose") == 5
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

    steps = {"compiles": step("c", 60, 5), "ours": step("o", 2, 9, 3), "limit": step("l", 2, 2, 2)}
    rows = script("measuring").measure(steps, CPU, 3, ready=["ours", "limit"], once=["compiles"])
    assert "".join(calls) == "c" + "col" + "ol" + "ol"
    assert [row["seconds"] for row in rows] == [5, 3, 2]


def test_a_step_that_fails_gets_a_row_and_no_further_turn(script):
    calls = []

    def greedy():
        calls.append("greedy")
        raise torch.cuda.OutOfMemoryError

    rows = script("measuring").measure({"greedy": greedy, "sound": list}, CPU, 2, announce=lambda name: None)
    assert rows[0] == {"name": "greedy", "failure": "out of memory"}
    assert rows[1]["rounds"] == 2
    assert calls == ["greedy"]


def build(script, case, shape):
    torch.manual_seed(0)
    return script("running").CASES[case](script("problems").Setting(shape=shape, dtype=torch.float32, device=CPU))


def test_the_command_knows_every_case(script):
    assert list(script("library").SHAPES) == list(script("running").CASES)


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        ("sizes", (32, 28)),
        ("images", (2, 5, 3, 4)),
        *((case, (32, 28, 8)) for case in ("distillation", "jsd", "saved_teacher", "token_scores", "rdrop")),
    ],
)
def test_the_baseline_computes_the_same_gradients(script, case, shape):
    steps = build(script, case, shape).steps
    baseline = next(iter(steps.values()))
    torch.testing.assert_close(steps["xentw"](), baseline())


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
            "limit: 3 bare matmuls",
        ],
        "sampled_flat 16x40x8": ["xentw", "xentw, 64 samples", "limit: one bare matmul"],
        "sampled_confident 16x40x8": ["xentw", "xentw, 64 samples", "limit: one bare matmul"],
    }


NOT_ON_A_GPU_MACHINE = "numba llvmlite fairseq hydra omegaconf transformers trl matplotlib hypothesis onnx onnxscript"
# Stands in for Cut Cross-Entropy: it takes the process down at one size, and elsewhere has no memory or no kernel.
AWKWARD_PEER = """
import os, torch
def linear_cross_entropy(hidden, weight, target, *, reduction, impl):
    if impl == "cce":
        raise torch.cuda.OutOfMemoryError
    if weight.shape[1] == 16:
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
    subprocess.run(command, cwd=tmp_path, env=os.environ | environment, check=True)

    tables = json.loads(output.read_text())["tables"]
    assert tables.pop("tests")["rows"] == [{"name": "passed", "tests": 12}]
    assert len(tables) == 10
    plans, failures = set(), set()
    for key, table in tables.items():
        rows = {row["name"]: row for row in table["rows"]}
        assert rows["xentw"]["seconds"] > 0, key
        plans |= {row["note"].partition("plan ")[2] for row in rows.values() if "note" in row}
        failures |= {(name, row["failure"]) for name, row in rows.items() if "failure" in row}
    assert plans == {'"keep"', '"accumulate"', '"recompute"', '"sample"'}
    assert failures == {
        ("Cut Cross-Entropy", "out of memory"),
        ("Cut Cross-Entropy, exact", "it crashed"),
        ("Cut Cross-Entropy, exact", "NotImplementedError: no kernel"),
    }
