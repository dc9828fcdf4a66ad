"""The benchmarks' results: tables in JSON files, and the same in Markdown.

A file is {"tables": {KEY: {"command": ..., "hardware": ..., "torch": ..., other facts, "rows": [...]}}}. Each row has a
"name". A timed row has "seconds" or "words_a_second", and may have "host_seconds", "mib", "error" and "note"; or else
it has a "failure". The first one that did not fail is the baseline, and ours is "xentw", or else the fact "subject".

A table with the fact "columns", which maps its rows' keys to headings, is shown as it is.
"""

import json
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

Row = dict[str, Any]  # as JSON holds it
Table = dict[str, Any]
HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
SMALL_PAGES = " without huge pages"  # ends the key of a table that was measured so
OURS = "xentw"
SAMPLES = 64
SAMPLED = f"xentw, {SAMPLES} samples"


def use_huge_pages() -> None:
    """Give the peers the huge pages that xentw asks for, unless the variable is set. Call it before torch starts."""
    os.environ.setdefault(HUGE_PAGES, "1")


def load(path: Path) -> dict[str, Table]:
    return json.loads(path.read_text(encoding="utf-8"))["tables"] if path.exists() else {}


def save(output: Path | str | None, key: str, rows: list[Row], **facts: object) -> None:
    """Print a table and, with `output`, keep it in that file beside the tables that have other keys."""
    command = shlex.join(["python", f"scripts/benchmarks/{Path(sys.argv[0]).name}", *sys.argv[1:]])
    command = re.sub(r" --output[ =]('[^']*'|\S+)", "", command)
    if os.environ.get(HUGE_PAGES) == "0":
        key, command = key + SMALL_PAGES, f"{HUGE_PAGES}=0 {command}"
    table = {"command": command, "hardware": _processor(), "torch": version("torch"), **facts, "rows": rows}
    print(f"\n{key}\n\n{markdown(table)}", flush=True)
    if output:
        path = Path(output)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.draft")  # so that a kill leaves the earlier tables whole
        draft.write_text(json.dumps({"tables": load(path) | {key: table}}, indent=1) + "\n", encoding="utf-8")
        draft.replace(path)


def _processor() -> str:
    facts = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    found = re.search(r"^model name\s*: (?P<name>.*)", facts, re.MULTILINE)
    return f"{os.cpu_count()} cores of {found['name'] if found else platform.machine()}"


def speed_ups(table: Table) -> dict[str, float]:
    """Of the rows that did not fail, over the first of them."""
    rows = [row for row in table["rows"] if "failure" not in row]
    speeds = {row["name"]: 1 / row["seconds"] if "seconds" in row else row["words_a_second"] for row in rows}
    baseline = next(iter(speeds.values()), 1)
    return {name: speed / baseline for name, speed in speeds.items()}


def markdown(table: Table, without_huge_pages: Table | None = None) -> str:
    rows = table["rows"]
    if "columns" in table:
        return grid(
            list(table["columns"].values()), [[_cell(row.get(key)) for key in table["columns"]] for row in rows]
        )

    ratios = speed_ups(table)
    small_page_ratios = speed_ups(without_huge_pages) if without_huge_pages else {}
    columns = {
        "": [row["name"] for row in rows],
        "ms": [milliseconds(row["seconds"]) if "seconds" in row else "" for row in rows],
        "host ms": [milliseconds(row["host_seconds"]) if "host_seconds" in row else "" for row in rows],
        "words a second": [_cell(row.get("words_a_second"), ".0f") for row in rows],
        "speed-up": [_cell(ratios.get(row["name"]), ".2f") for row in rows],
        "speed-up without huge pages": [_cell(small_page_ratios.get(row["name"]), ".2f") for row in rows],
        "MiB": [_cell(row.get("mib"), ".0f") for row in rows],
        "error of the gradient": [_cell(row.get("error"), ".2%") for row in rows],
        "note": [_cell(row.get("failure", row.get("note"))) for row in rows],
    }
    filled = {heading: cells for heading, cells in columns.items() if any(cells)}
    return grid(list(filled), zip(*filled.values(), strict=True))


def _cell(value: object, form: str = "") -> str:
    """A peer's error message may hold anything, and stays text."""
    if value is None:
        return ""
    return re.sub(r"([|<\[\\])", r"\\\1", " ".join(format(value, form).split()))


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.0f}" if seconds >= 0.1 else f"{1000 * seconds:.3g}"


def grid(head: list[str], lines: Iterable[Sequence[str]]) -> str:
    first, *others = (f"| {' | '.join(cells)} |" for cells in [head, *lines])
    return "\n".join([first, "|---" * len(head) + "|", *others])
