"""The report as one HTML page that loads nothing else."""

from html import escape
from itertools import chain, repeat

from xentw.sweeps.chart import COLOURS, GREY, Line, line_chart
from xentw.sweeps.ranking import Ranking

# How a page of ours begins, so that no other file is ever replaced.
SIGNATURE = (
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="xentw report">'
)

_BAND_KEYS = [f"{measure}_{band}" for measure in ("nll", "accuracy") for band in ("rare", "middle", "frequent")]
_STYLE = """
:root { color-scheme: light dark } h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2.2rem }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1240px; margin: 2rem auto; padding: 0 1rem }
h1, p { overflow-wrap: anywhere } .scroll { overflow-x: auto } tbody tr:hover { background: #8881 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; text-align: left; white-space: nowrap; border-bottom: 1px solid #8884 }
.rank-1 { font-weight: 600 } .rank-None, .remark { color: light-dark(#b3261e, #ff8a80) }
.key { display: inline-block; width: 1.4rem; vertical-align: middle; border-top: 3px solid }
.rank-None .key { border-top-style: dashed } g:hover polyline:first-of-type { stroke-width: 3.5 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(330px, 100%), 1fr)); gap: 1rem }
svg { margin-top: 1rem; max-width: 600px; background: none !important; color: inherit !important }
"""


def render(title: str, ranking: Ranking) -> str:
    curves = _chart(ranking, "validation", ranking.metric)
    curves += _chart(ranking, "training", "nll_loss") or _chart(ranking, "training", "loss")
    body = [
        f"<h1>{escape(title)}</h1><p>{escape(ranking.verdict())}</p>{_table(ranking, ranking.table())}",
        *(f'<p class="remark">{escape(remark)}</p>' for remark in ranking.remarks()),
        f"<h2>Curves</h2><p>The first {len(COLOURS)} settings have a colour, and runs without a rank are dashed. ",
        f'Point at a line for its settings.</p><div class="charts">{curves}</div><h2>Frequency bands</h2>',
    ]
    if band_curves := "".join(_chart(ranking, "validation", key) for key in _BAND_KEYS):
        rows = [["run", *_BAND_KEYS]]
        for entry in ranking.entries:
            rows.append([entry.run.name, *(f"{entry.best[k]:.2f}" if k in entry.best else "-" for k in _BAND_KEYS)])
        body.append("<p>At each run's best validation, by how often a target occurs in training. The nll is in bits, ")
        body.append(f'and accuracy in percent.</p>{_table(ranking, rows)}<div class="charts">{band_curves}</div>')
    else:
        body.append("<p>No run logged them. Train with <code>criterion.report_frequency_bands=true</code>.</p>")
    return (
        f'{SIGNATURE}<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n<body>{''.join(body)}</body></html>\n"
    )


def _colours(ranking: Ranking) -> list[str]:
    """One for each entry. The seeds of a setting share theirs."""
    sizes = [*map(len, ranking.groups), *(1 for entry in ranking.entries if entry.rank is None)]
    return [colour for colour, size in zip(chain(COLOURS, repeat(GREY)), sizes, strict=False) for _ in range(size)]


def _table(ranking: Ranking, rows: list[list[str]]) -> str:
    """`rows` holds a header, then a row for each entry."""
    header = "".join(f"<th>{escape(cell)}</th>" for cell in rows[0])
    body = "".join(
        f'<tr class="rank-{entry.rank}"><td><span class="key" style="color:{colour}"></span></td>'
        f"{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>"
        for entry, colour, row in zip(ranking.entries, _colours(ranking), rows[1:], strict=True)
    )
    return f'<div class="scroll"><table><thead><tr><td></td>{header}</tr></thead><tbody>{body}</tbody></table></div>'


def _chart(ranking: Ranking, stage: str, key: str) -> str:
    lines = []
    for entry, colour in zip(ranking.entries, _colours(ranking), strict=True):
        run = entry.run
        curve = run.validations if stage == "validation" else max(run.intervals, run.epochs, key=len)
        label = "\n".join([f"run {run.name}", *(f"{name}={run.settings.get(name)}" for name in ranking.differing)])
        points = [(updates, record[key]) for updates, record in curve.items() if key in record]
        lines.append(Line(label, points, colour, dashed=entry.rank is None))
    return line_chart(f"{stage} {key}", lines)
