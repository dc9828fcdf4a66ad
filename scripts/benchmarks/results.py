"""The benchmarks' results: tables in JSON files, and the same in Markdown.

A file is {"tables": {KEY: {"command": ..., "hardware": ..., "torch": ..., other facts, "rows": [...]}}}. A row has a
"name", either "seconds" or "words_a_second", and may have "mib". The first row is the baseline, and ours is "xentw".
"""

import json
import os
import platform
import re
import shlex
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Table = dict[str, Any]
HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"
SMALL_PAGES = " without huge pages"  # ends the key of a table that was measured so


def use_huge_pages() -> None:
    """Give the peers the huge pages that xentw asks for, unless the variable is set. Call it before torch starts."""
    os.environ.setdefault(HUGE_PAGES, "1")


def load(path: Path) -> dict[str, Table]:
    return json.loads(path.read_text(encoding="utf-8"))["tables"] if path.exists() else {}


def save(output: Path | str | None, key: str, rows: list[Row], **facts: Any) -> None:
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
        path.write_text(json.dumps({"tables": load(path) | {key: table}}, indent=1) + "\n", encoding="utf-8")


def _processor() -> str:
    facts = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = re.search(r"^model name\s*: (.*)", facts, re.MULTILINE)
    return f"{os.cpu_count()} cores of {name[1] if name else platform.machine()}"


def speed_ups(table: Table) -> dict[str, float]:
    speeds = {row["name"]: 1 / row["seconds"] if "seconds" in row else row["words_a_second"] for row in table["rows"]}
    baseline = next(iter(speeds.values()))
    return {name: speed / baseline for name, speed in speeds.items()}


def markdown(table: Table, without_huge_pages: Table | None = None) -> str:
    rows = table["rows"]
    if "seconds" in rows[0]:
        columns = {"ms": [milliseconds(row["seconds"]) for row in rows]}
    else:
        columns = {"words a second": [f"{row['words_a_second']:.0f}" for row in rows]}
    columns["speed-up"] = [f"{ratio:.2f}" for ratio in speed_ups(table).values()]
    if without_huge_pages:
        ratios = speed_ups(without_huge_pages)
        columns["speed-up without huge pages"] = [
            f"{ratios[r['name']]:.2f}" if r["name"] in ratios else "" for r in rows
        ]
    if any("mib" in row for row in rows):
        columns["MiB"] = [f"{row['mib']:.0f}" if "mib" in row else "" for row in rows]
    return grid(["", *columns], list(zip([row["name"] for row in rows], *columns.values(), strict=True)))


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:.0f}" if seconds >= 0.1 else f"{1000 * seconds:.3g}"


def grid(head: list[str], lines: list[Any]) -> str:
    first, *others = (f"| {' | '.join(cells)} |" for cells in [head, *lines])
    return "\n".join([first, "|---" * len(head) + "|", *others])
