"""Write the results in docs/benchmarks into the pages, and draw docs/speed.svg.

In the README or a page of docs/, the text from one of these lines to the next `<!-- end -->` is replaced:

    <!-- table FILE: KEY -->     the table of that key in docs/benchmarks/FILE.json
    <!-- sizes FILE: CASE -->    a line for each table whose key is CASE and a size
    <!-- headline -->            the README's chart and figures
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from charts import speed_chart  # noqa: E402
from matplotlib.figure import Figure  # noqa: E402
from results import SMALL_PAGES, Table, grid, load, markdown, milliseconds, speed_ups  # noqa: E402

from xentw.sweeps.chart import save_figure  # noqa: E402

Results = dict[str, dict[str, Table]]  # by file and key
NOT_MEASURED = "Not measured."
HEADLINE = {  # a panel's title: the words in the README, the file and the key
    "The loss": ("the loss, 4096 rows x 32768 classes", "library", "loss 4096x32768"),
    "With its projection": ("the same with its projection, 512 wide", "library", "fused 4096x32768x512"),
    "Whole training runs": ("`fairseq-train`, a small transformer on Multi30k", "training", "training"),
}
_MARKED = re.compile(r"^(<!-- (table|sizes|headline)(?: (\w+): (.+?))? -->\n).*?^(?=<!-- end -->)", re.M | re.S)


def provenance(tables: list[Table]) -> str:
    commands = " and ".join(dict.fromkeys(f"`{table['command']}`" for table in tables))
    machines = "; ".join(dict.fromkeys(f"{table['hardware']}, with torch {table['torch']}" for table in tables))
    return f"From {commands}, on {machines}."


def one_table(tables: dict[str, Table], key: str) -> str:
    if key not in tables:
        return NOT_MEASURED
    table, twin = tables[key], tables.get(key + SMALL_PAGES)
    ratios = speed_ups(table)
    limits = [ratio for name, ratio in ratios.items() if name.startswith("limit") and "xentw" in ratios]
    remarks = [f"xentw takes {ratio / ratios['xentw']:.2f} times as long as the limit." for ratio in limits]
    return "\n".join([markdown(table, twin), "", *remarks, provenance([table, twin] if twin else [table])])


def sizes(tables: dict[str, Table], case: str) -> str:
    found = {key.split()[1]: table for key, table in tables.items() if re.fullmatch(rf"{case} [\dx]+", key)}
    if not found:
        return NOT_MEASURED
    baseline, *others = speed_ups(next(iter(found.values())))
    lines = [
        [size.replace("x", " x "), milliseconds(table["rows"][0]["seconds"])]
        + [f"{speed_ups(table)[name]:.2f}" for name in others]
        for size, table in found.items()
    ]
    head = ["size", f"{baseline}, ms", *(f"{name}, speed-up" for name in others)]
    return f"{grid(head, lines)}\n\n{provenance(list(found.values()))}"


def headline_tables(results: Results) -> dict[str, Table]:
    return {title: results[file][key] for title, (_, file, key) in HEADLINE.items() if key in results.get(file, {})}


def headline(results: Results) -> str:
    tables, lines = headline_tables(results), []
    if not tables:
        return NOT_MEASURED
    for title, table in tables.items():
        words, file, key = HEADLINE[title]
        speed = f"{speed_ups(table)['xentw']:.1f} times"
        if twin := results[file].get(key + SMALL_PAGES):
            speed += f" ({speed_ups(twin)['xentw']:.1f} without huge pages)"
        memory = {row["name"]: row["mib"] for row in table["rows"]}
        lines.append([words, speed, f"{table['rows'][0]['mib']:.0f} and {memory['xentw']:.0f} MiB"])
    hardware = "; ".join(dict.fromkeys(table["hardware"] for table in tables.values()))
    head = [f"on {hardware}", "speed over stock fairseq", "memory, stock and xentw"]
    return f"![Speed relative to stock fairseq](docs/speed.svg)\n\n{grid(head, lines)}"


def chart(tables: dict[str, Table]) -> Figure:
    data = {
        title: {name.strip("`"): ratio for name, ratio in speed_ups(table).items() if not name.startswith("limit")}
        for title, table in tables.items()
    }
    caption = "Speed relative to stock fairseq, on a CPU with huge pages for all. Each panel has its own scale."
    return speed_chart(data, caption)


def load_results(root: Path) -> Results:
    return {path.stem: load(path) for path in root.glob("docs/benchmarks/*.json")}


def draw_chart(root: Path) -> None:
    if tables := headline_tables(load_results(root)):
        save_figure(chart(tables), root / "docs/speed.svg")


def published(root: Path) -> dict[Path, str]:
    """What each page should hold."""
    results = load_results(root)

    def fill(match: re.Match[str]) -> str:
        marker, kind, file, key = match.groups()
        if kind == "headline":
            return f"{marker}\n{headline(results)}\n\n"
        return f"{marker}\n{(one_table if kind == 'table' else sizes)(results.get(file, {}), key)}\n\n"

    pages = [root / "README.md", *root.glob("docs/*.md")]
    return {page: _MARKED.sub(fill, page.read_text(encoding="utf-8")) for page in pages}


if __name__ == "__main__":
    draw_chart(ROOT)
    for path, text in published(ROOT).items():
        path.write_text(text, encoding="utf-8")
        if NOT_MEASURED in text:
            print(f"{path.relative_to(ROOT)} has {text.count(NOT_MEASURED)} tables that were not measured")
