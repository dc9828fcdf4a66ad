"""Write the results in docs/benchmarks into the pages, and draw docs/speed.svg.

In the README or a page of docs/, the text from one of these lines to the next `<!-- end -->` is replaced:

    <!-- table FILE: KEY -->     the table of that key in docs/benchmarks/FILE.json
    <!-- sizes FILE: CASE -->    a line for each table whose key is CASE and a size
    <!-- all FILE -->            every table in that file, under its key
    <!-- headline -->            the README's chart and figures
"""

import re
import sys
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
    r"^(?P<marker><!-- (?P<kind>table|sizes|all|headline)(?: (?P<file>\w+)(?:: (?P<key>[^\n]+?))?)? -->\n)"
    r".*?^(?=<!-- end -->)",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True, kw_only=True)
class Headline:
    words: str  # in the README
    file: str
    key: str
    row: str = OURS
    panel: str | None = None  # the title in the chart, which shows the whole table


HEADLINES = (
    Headline(words="the loss, 4096 rows x 32768 classes", file="library", key="loss 4096x32768", panel="The loss"),
    Headline(
        words="the same with its projection, 512 wide",
        file="library",
        key="fused 4096x32768x512",
        panel="With its projection",
    ),
    Headline(
        words="`fairseq-train`, a small transformer on Multi30k",
        file="training",
        key="training",
        panel="Whole training runs",
    ),
    Headline(words="the same with a sampled gradient", file="training", key="training", row=SAMPLED),
)


def provenance(tables: list[Table]) -> str:
    commands = " and ".join(dict.fromkeys(f"`{table['command']}`" for table in tables))
    machines = "; ".join(dict.fromkeys(f"{table['hardware']}, with torch {table['torch']}" for table in tables))
    return f"From {commands}, on {machines}."


def remarks(table: Table) -> list[str]:
    """The ratios that the column of speed-ups does not show."""
    if "columns" in table:
        return []
    ratios, subject = speed_ups(table), table.get("subject", OURS)
    found = []
    if OURS in ratios and SAMPLED in ratios and next(iter(ratios)) != OURS:
        found.append(f"The sampled gradient is {ratios[SAMPLED] / ratios[OURS]:.2f} times as fast as the exact one.")
    for name, ratio in ratios.items():
        if name.startswith("limit") and subject in ratios:
            who = "The sampled gradient" if subject == SAMPLED else subject
            found.append(f"{who} takes {ratio / ratios[subject]:.2f} times as long as the limit.")
    return found


def one_table(tables: dict[str, Table], key: str) -> str:
    if key not in tables:
        return NOT_MEASURED
    table, twin = tables[key], tables.get(key + SMALL_PAGES)
    return "\n".join([markdown(table, twin), "", *remarks(table), provenance([table, twin] if twin else [table])])


def all_tables(tables: dict[str, Table]) -> str:
    return "\n\n".join(f"**{key}**\n\n{one_table(tables, key)}" for key in tables) or NOT_MEASURED


def sizes(tables: dict[str, Table], case: str) -> str:
    found = {
        key.removeprefix(f"{case} "): table for key, table in tables.items() if re.fullmatch(rf"{case} [\dx]+", key)
    }
    if not found:
        return NOT_MEASURED
    baseline, *others = speed_ups(next(iter(found.values())))
    lines = []
    for size, table in found.items():
        ratios = [f"{speed_ups(table)[name]:.2f}" for name in others]
        lines.append([size.replace("x", " x "), milliseconds(rows_by_name(table)[baseline]["seconds"]), *ratios])
    head = ["size", f"{baseline}, ms", *(f"{name}, speed-up" for name in others)]
    return f"{grid(head, lines)}\n\n{provenance(list(found.values()))}"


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
    hardware = "; ".join(dict.fromkeys(table["hardware"] for table in tables.values()))
    head = [f"on {hardware}", "speed over stock fairseq", "memory, stock and xentw"]
    return f"![Speed relative to stock fairseq](docs/speed.svg)\n\n{grid(head, lines)}"


def chart(tables: dict[str, Table]) -> Figure:
    data = {
        title: {
            name.replace("`", ""): ratio for name, ratio in speed_ups(table).items() if not name.startswith("limit")
        }
        for title, table in tables.items()
    }
    caption = "Speed relative to stock fairseq, on a CPU with huge pages for all. Each panel has its own scale."
    return speed_chart(data, caption)


def load_results(root: Path) -> Results:
    return {path.stem: load(path) for path in root.glob("docs/benchmarks/*.json")}


def draw_chart(root: Path) -> None:
    measured = measured_headlines(load_results(root))
    if tables := {line.panel: table for line, table in measured.items() if line.panel}:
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
