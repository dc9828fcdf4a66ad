"""The benchmarks compare like with like, and the pages show what they measured."""

import importlib
import json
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
    markers = ["table library: loss 4096x32768", "sizes library: sizes", "table library: other", "headline"]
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
        "| the loss, 4096 rows x 32768 classes | 4.0 times (16.0 without huge pages) | 200 and 50 MiB |",
    } <= set(texts[readme].splitlines())
    assert texts[readme].count("prose") == 4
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


@pytest.mark.parametrize(
    ("case", "shape"),
    [("sizes", (32, 28)), ("images", (2, 5, 3, 4)), ("distillation", (32, 28, 8)), ("rdrop", (32, 28, 8))],
)
def test_the_baseline_computes_the_same_gradients(script, case, shape):
    torch.manual_seed(0)
    steps = getattr(script("cases"), case)(shape, torch.float32, CPU)
    baseline = next(iter(steps.values()))
    for name in filter(lambda name: name.startswith("xentw"), steps):
        torch.testing.assert_close(steps[name](), baseline())


@pytest.mark.slow
def test_the_benchmark_runs(tmp_path):
    output = tmp_path / "library.json"
    options = ["--shape", "16x40x8", "--skip", "compile", "--rounds", 1, "--output", output]
    run("python", ROOT / "scripts/benchmarks/library.py", "fused", *options)
    rows = json.loads(output.read_text())["tables"]["fused 16x40x8"]["rows"]
    assert [row["name"] for row in rows] == ["stock fairseq", "xentw, not fused", "xentw", "limit: 3 bare matmuls"]
    assert all(row["seconds"] > 0 for row in rows)
