"""The report as one HTML page that loads nothing else."""

from html import escape
from itertools import chain, repeat
from pathlib import Path
from typing import Literal

from xentw import files
from xentw.sweeps import summary
from xentw.sweeps.chart import COLOURS, GREY, ChartLine, curves_svg
from xentw.sweeps.ranking import Entry, Group, Ranking

# How a page of ours begins, so that no other file is ever replaced.
_SIGNATURE = (
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="xentw report">'
)

_BAND_KEYS = [f"{measure}_{band}" for measure in ("nll", "accuracy") for band in ("rare", "middle", "frequent")]
_STYLE = """
:root { color-scheme: light dark } h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2.2rem }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1240px; margin: 2rem auto; padding: 0 1rem }
h1, p { overflow-wrap: anywhere } .scroll { overflow-x: auto } tbody tr:hover { background: #8881 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; text-align: left; white-space: nowrap; border-bottom: 1px solid #8884 }
.rank-1 { font-weight: 600 } .unranked, .remark { color: light-dark(#b3261e, #ff8a80) }
.key { display: inline-block; width: 1.4rem; vertical-align: middle; border-top: 3px solid }
.unranked .key { border-top-style: dashed } .curve:hover > path { stroke-width: 3.5 !important }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(330px, 100%), 1fr)); gap: 1rem }
svg { margin-top: 1rem; width: 100%; height: auto; max-width: 600px } svg text { fill: currentColor }
"""


def write(path: Path, title: str, ranking: Ranking) -> None:
    """Write the page for `ranking` to `path`. A file there is replaced only if it is an earlier report, or empty."""
    if path.is_file():
        signature = _SIGNATURE.encode()
        with path.open("rb") as existing:
            start = existing.read(len(signature))
        if not signature.startswith(start):
            raise FileExistsError(f"{path} exists and is not an xentw report; name another file with --output")
    files.write_bytes(path, _render(title, ranking).encode(errors="backslashreplace"))


def _render(title: str, ranking: Ranking) -> str:
    body = [
        f"<h1>{escape(title)}</h1>",
        f"<p>{escape(summary.verdict(ranking))}</p>",
        _table(ranking, summary.table(ranking)),
        *(f'<p class="remark">{escape(remark)}</p>' for remark in summary.remarks(ranking)),
        f"<h2>Curves</h2>{_curves(ranking)}",
        f"<h2>Frequency bands</h2>{_bands(ranking)}",
    ]
    return (
        f'{_SIGNATURE}<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n<body>{''.join(body)}</body></html>\n"
    )


def _curves(ranking: Ranking) -> str:
    validation = _chart(ranking, "validation", ranking.metric)
    training = _chart(ranking, "training", "nll_loss") or _chart(ranking, "training", "loss")
    return (
        f"<p>The first {len(COLOURS)} settings have a colour, and runs without a rank are dashed. "
        f'Point at a line for its settings.</p><div class="charts">{validation}{training}</div>'
    )


def _bands(ranking: Ranking) -> str:
    charts = "".join(_chart(ranking, "validation", key) for key in _BAND_KEYS)
    if not charts:
        return "<p>No run logged them. Train with <code>criterion.report_frequency_bands=true</code>.</p>"
    rows = [["run", *_BAND_KEYS]]
    for entry in ranking.entries:
        scores = [f"{entry.best[key]:.2f}" if key in entry.best else "-" for key in _BAND_KEYS]
        rows.append([entry.run.name, *scores])
    table = _table(ranking, rows)
    return (
        "<p>At each run's best validation, by how often a target occurs in training. "
        f'The nll is in bits, and accuracy in percent.</p>{table}<div class="charts">{charts}</div>'
    )


def _coloured(ranking: Ranking) -> list[tuple[Entry, Group, str]]:
    """Each entry, with its group and its colour. The seeds of a setting share their colour."""
    coloured = zip(ranking.groups, chain(COLOURS, repeat(GREY)), strict=False)
    return [(entry, group, colour) for group, colour in coloured for entry in group.entries]


def _table(ranking: Ranking, table: list[list[str]]) -> str:
    headings, *rows = table
    header = "".join(f"<th>{escape(cell)}</th>" for cell in headings)
    body = ""
    for (_, group, colour), row in zip(_coloured(ranking), rows, strict=True):
        kind = "unranked" if group.rank is None else f"rank-{group.rank}"
        key = f'<td><span class="key" style="color:{colour}"></span></td>'
        cells = "".join(f"<td>{escape(cell)}</td>" for cell in row)
        body += f'<tr class="{kind}">{key}{cells}</tr>'
    return f'<div class="scroll"><table><thead><tr><td></td>{header}</tr></thead><tbody>{body}</tbody></table></div>'


def _chart(ranking: Ranking, stage: Literal["validation", "training"], key: str) -> str:
    lines = []
    for entry, group, colour in _coloured(ranking):
        run = entry.run
        curve = run.validations if stage == "validation" else max(run.intervals, run.epochs, key=len)
        values = {updates: record[key] for updates, record in curve.items() if key in record}
        if values:
            settings = [f"{name}={run.settings.get(name)}" for name in ranking.differing]
            label = "\n".join([f"run {run.name}", *settings])
            lines.append(ChartLine(label, values, colour, dashed=group.rank is None))
    return curves_svg(f"{stage} {key}", lines) if lines else ""
