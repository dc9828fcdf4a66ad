"""Write the results in docs/benchmarks into the pages, and draw docs/speed.svg.

In the README or a page of docs/, the text from one of these lines to the next `<!-- end -->` is replaced:

    <!-- table FILE: KEY -->     the table of that key in docs/benchmarks/FILE.json
    <!-- sizes FILE: CASE -->    a line for each table whose key is CASE and a size
    <!-- all FILE -->            every table in that file, under its key
    <!-- gains -->               a line for each size of the case `fused`, and the chart
    <!-- objectives -->          a line for each of the other objectives
    <!-- hardware -->            the machines on which library.json was measured
    <!-- headline -->            the README's chart and figures
"""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from charts import speed_chart  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from results import OURS, SAMPLED, SMALL_PAGES, Row, Table, grid, load, markdown, milliseconds, speed_ups  # noqa: E402

from xentw import files  # noqa: E402
from xentw.sweeps.chart import save_figure  # noqa: E402

Results = dict[str, dict[str, Table]]  # by file and key
NOT_MEASURED = "Not measured."
_MARKED = re.compile(
    r"^(?P<marker><!-- (?P<kind>table|sizes|all|gains|objectives|hardware|headline)"
    r"(?: (?P<file>\w+)(?:: (?P<key>[^\n]+?))?)? -->\n)"
    r".*?^(?=<!-- end -->)",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True, kw_only=True)
class Headline:
    words: str  # in the README
    file: str
    key: str
    row: str = OURS


HEADLINES = (
    Headline(words="the loss, 4096 rows x 32768 classes", file="library", key="loss 4096x32768"),
    Headline(words="the same with its projection, 512 wide", file="library", key="fused 4096x32768x512"),
    Headline(words="`fairseq-train`, a small transformer on Multi30k", file="training", key="training"),
    Headline(words="the same with a sampled gradient", file="training", key="training", row=SAMPLED),
)
GAINS = {  # the heading of each row of the case `fused` that gets a column
    "`torch.compile`": "`torch.compile`",
    "xentw, not fused": "not fused",
    OURS: "fused",
    "xentw, `recompute=True`": "recomputed",
    SAMPLED: "sampled",
    "limit: 3 bare matmuls": "three matmuls",
    "limit: one bare matmul": "one matmul",
}
OBJECTIVES = {
    "capped": "a soft cap",
    "focal_and_z_loss": "focal term and z-loss",
    "distillation": "a live teacher",
    "jsd": "the same, Jensen-Shannon",
    "saved_teacher": "a saved teacher, K = 32",
    "rdrop": "R-Drop",
    "token_scores": "`token_scores`, with entropy",
}


def commands(tables: Iterable[Table]) -> str:
    distinct = dict.fromkeys(f"`{table['command']}`" for table in tables)
    return f"From {' and '.join(distinct)}."


def hardware(tables: Iterable[Table]) -> str:
    machines = dict.fromkeys(f"{table['hardware']}, with torch {table['torch']}" for table in tables)
    return f"Measured on {'; '.join(machines)}." if machines else NOT_MEASURED


def one_table(tables: dict[str, Table], key: str) -> str:
    if key not in tables:
        return NOT_MEASURED
    table, twin = tables[key], tables.get(key + SMALL_PAGES)
    return f"{markdown(table, twin)}\n\n{commands([table, twin] if twin else [table])}"


def all_tables(tables: dict[str, Table]) -> str:
    return "\n\n".join([*(f"**{key}**\n\n{one_table(tables, key)}" for key in tables), hardware(tables.values())])


def by_size(tables: dict[str, Table], case: str) -> dict[str, Table]:
    """The tables of one case, each under its size."""
    keys = (key for key in tables if re.fullmatch(rf"{case} [\dx]+", key))
    return {key.removeprefix(f"{case} ").replace("x", " x "): tables[key] for key in keys}


def sizes(tables: dict[str, Table], case: str) -> str:
    found = by_size(tables, case)
    if not found:
        return NOT_MEASURED
    baseline, *others = speed_ups(next(iter(found.values())))
    lines = []
    for size, table in found.items():
        ratios = [f"{speed_ups(table)[name]:.2f}" for name in others]
        lines.append([size, milliseconds(rows_by_name(table)[baseline]["seconds"]), *ratios])
    head = ["size", f"{baseline}, ms", *(f"{name}, speed-up" for name in others)]
    return f"{grid(head, lines)}\n\n{commands(found.values())}"


def gains(tables: dict[str, Table]) -> str:
    found = by_size(tables, "fused")
    if not found:
        return NOT_MEASURED
    lines = []
    for size, table in found.items():
        stock, *_ = table["rows"]
        ratios = [f"{speed_ups(table)[name]:.2f}" for name in GAINS]
        memory = f"{stock['mib']} and {rows_by_name(table)[OURS]['mib']}"
        lines.append([size, milliseconds(stock["seconds"]), *ratios, memory])
    head = ["rows x classes x width", "stock, ms", *GAINS.values(), "MiB, stock and fused"]
    return f"{grid(head, lines)}\n\n![Speed relative to stock fairseq](speed.svg)\n\n{commands(found.values())}"


def objectives(tables: dict[str, Table]) -> str:
    found = {words: table for case, words in OBJECTIVES.items() for table in by_size(tables, case).values()}
    if not found:
        return NOT_MEASURED
    lines = []
    for words, table in found.items():
        plain, *_, limit = table["rows"]
        ratios = [f"{speed_ups(table)[name]:.2f}" for name in ("`torch.compile`", OURS, limit["name"])]
        memory = f"{plain['mib']} and {rows_by_name(table)[OURS]['mib']}"
        lines.append([words, milliseconds(plain["seconds"]), *ratios, memory])
    head = ["objective", "plain torch, ms", "`torch.compile`", OURS, "bare matmuls", "MiB, plain and xentw"]
    return f"{grid(head, lines)}\n\n{commands(found.values())}"


def rows_by_name(table: Table) -> dict[str, Row]:
    return {row["name"]: row for row in table["rows"]}


def measured_headlines(results: Results) -> dict[Headline, Table]:
    tables = {line: results.get(line.file, {}).get(line.key) for line in HEADLINES}
    return {line: table for line, table in tables.items() if table and line.row in speed_ups(table)}


def headline(results: Results) -> str:
    tables = measured_headlines(results)
    if not tables:
        return NOT_MEASURED
    lines = []
    for line, table in tables.items():
        speed = f"{speed_ups(table)[line.row]:.1f} times"
        if twin := results[line.file].get(line.key + SMALL_PAGES):
            speed += f" ({speed_ups(twin)[line.row]:.1f} without huge pages)"
        stock, *_ = table["rows"]
        lines.append([line.words, speed, f"{stock['mib']:.0f} and {rows_by_name(table)[line.row]['mib']:.0f} MiB"])
    machines = "; ".join(dict.fromkeys(table["hardware"] for table in tables.values()))
    head = [f"on {machines}", "speed over stock fairseq", "memory, stock and xentw"]
    return f"![Speed relative to stock fairseq](docs/speed.svg)\n\n{grid(head, lines)}"


def chart(tables: dict[str, Table]) -> Figure:
    data = {
        title: {
            name.replace("`", ""): ratio for name, ratio in speed_ups(table).items() if not name.startswith("limit")
        }
        for title, table in tables.items()
    }
    caption = "The last layer and its loss: speed relative to stock fairseq on a CPU, by rows x classes x width."
    return speed_chart(data, caption)


def load_results(root: Path) -> Results:
    return {path.stem: load(path) for path in root.glob("docs/benchmarks/*.json")}


def draw_chart(root: Path) -> None:
    if tables := by_size(load_results(root).get("library", {}), "fused"):
        save_figure(chart(tables), root / "docs/speed.svg")


def published(root: Path) -> dict[Path, str]:
    """What each page should hold."""
    results = load_results(root)

    def fill(match: re.Match[str]) -> str:
        tables = results.get(match["file"], {})
        if match["kind"] == "table":
            text = one_table(tables, match["key"])
        elif match["kind"] == "sizes":
            text = sizes(tables, match["key"])
        elif match["kind"] == "all":
            text = all_tables(tables)
        elif match["kind"] == "gains":
            text = gains(results.get("library", {}))
        elif match["kind"] == "objectives":
            text = objectives(results.get("library", {}))
        elif match["kind"] == "hardware":
            text = hardware(results.get("library", {}).values())
        else:
            text = headline(results)
        return f"{match['marker']}\n{text}\n\n"

    pages = [root / "README.md", *root.glob("docs/*.md")]
    return {page: _MARKED.sub(fill, page.read_text(encoding="utf-8")) for page in pages}


if __name__ == "__main__":
    draw_chart(ROOT)
    for path, text in published(ROOT).items():
        files.write_text(path, text)
        if NOT_MEASURED in text:
            print(f"{path.relative_to(ROOT)} has {text.count(NOT_MEASURED)} tables that were not measured")
