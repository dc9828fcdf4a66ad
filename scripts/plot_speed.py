"""Draw docs/speed.png from the tables of docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
SECTIONS = ("The loss", "The fused projection", "Whole training runs")


def speed_ups(page: str, section: str) -> dict[str, float]:
    """The rows of the section's four-column table, less the hardware's limit."""
    text = page.split(f"## {section}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| ([^|]+) \| \d+ \| ([\d.]+) \| \d+ \|$", text, re.MULTILINE)
    return {name.strip("`"): float(ratio) for name, ratio in rows if not name.startswith("limit")}


def main() -> None:
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    figure = Figure(figsize=(10, 2.3), layout="constrained")
    for panel, section in zip(figure.subplots(1, len(SECTIONS)), SECTIONS, strict=True):
        ratios = speed_ups(page, section)
        colours = ["#1f6fb2" if name == "xentw" else "#b4bcc4" for name in ratios]
        panel.bar_label(panel.barh(list(ratios), list(ratios.values()), color=colours), fmt="%.1fx", padding=3)
        panel.set(title=section, xticks=[], xlim=(0, 1.25 * max(ratios.values())), ylim=(3.5, -0.5))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Speed relative to stock fairseq, on two CPU cores. Each panel has its own scale.", size="medium")
    figure.savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
