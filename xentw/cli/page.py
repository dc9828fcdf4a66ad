"""The report as one HTML page that loads nothing else."""

from collections.abc import Callable
from html import escape

from xentw.cli.chart import Line, line_chart
from xentw.cli.ranking import Ranking
from xentw.cli.runs import Record, Run

# How a page of ours begins, so that no other file is ever replaced.
SIGNATURE = (
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="xentw report">'
)

_BAND_KEYS = [f"{measure}_{band}" for measure in ("nll", "accuracy") for band in ("rare", "middle", "frequent")]
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b52c7", "#8c6d31")
_STYLE = """
:root { color-scheme: light dark; --rule: #8884; --faint: #8881; --alarm: light-dark(#b3261e, #ff8a80) }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1240px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin-top: 2.2rem }
li { overflow-wrap: anywhere }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; text-align: left; white-space: nowrap; border-bottom: 1px solid var(--rule) }
tbody tr:hover { background: var(--faint) }
tr.best { font-weight: 600 } tr.unranked, .caution { color: var(--alarm) }
.key { display: inline-block; width: 1.4rem; vertical-align: middle; border-top: 3px solid var(--colour, #999) }
.unranked .key { border-top-style: dashed }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(330px, 100%), 1fr)); gap: 1rem }
figure { margin: 1rem 0 0; max-width: 600px } figcaption { font-weight: 600 }
svg text { font-size: 11px; fill: currentColor } .grid { stroke: var(--rule) }
.line { stroke: var(--colour, #999); fill: var(--colour, #999); stroke-width: 1.6 } .line polyline { fill: none }
.line.unranked polyline { stroke-dasharray: 5 3 } .line:hover { stroke-width: 3.5 }
""" + "".join(f".run{index} {{ --colour: {colour} }}\n" for index, colour in enumerate(_COLOURS))


def render(title: str, ranking: Ranking) -> str:
    def validation(run: Run) -> dict[float, Record]:
        return run.validations

    def training(run: Run) -> dict[float, Record]:
        return max(run.intervals, run.epochs, key=len)

    curves = _chart(ranking, f"validation {ranking.metric}", validation, ranking.metric)
    curves += _chart(ranking, "training nll_loss", training, "nll_loss") or _chart(
        ranking, "training loss", training, "loss"
    )
    causes = ranking.causes()
    body = [
        f"<h1>{escape(title)}</h1><p>{escape(ranking.verdict())}</p>",
        *(f'<p class="caution">{escape(caution)}</p>' for caution in ranking.cautions()),
        _table(ranking, ranking.table()),
        f"<ul>{''.join(f'<li>{escape(cause)}</li>' for cause in causes)}</ul>" if causes else "",
        "<h2>Curves</h2>",
        f"<p>The first {len(_COLOURS)} runs have a colour, and runs without a rank are dashed. A dot ends each line. ",
        f'Point at a line for its settings.</p><div class="charts">{curves}</div>',
        "<h2>Frequency bands</h2>",
    ]
    band_curves = "".join(_chart(ranking, f"validation {key}", validation, key) for key in _BAND_KEYS)
    if band_curves:
        body.append("<p>At each run's best validation, by how often a target occurs in training. ")
        body.append("The nll is in bits, and accuracy in percent.</p>")
        body += [_table(ranking, _band_rows(ranking)), f'<div class="charts">{band_curves}</div>']
    else:
        body.append("<p>No run logged them. Train with <code>criterion.report_frequency_bands=true</code>.</p>")
    return (
        f'{SIGNATURE}<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>\n<body>{''.join(body)}</body></html>\n"
    )


def _css_classes(ranking: Ranking) -> list[str]:
    marks = {None: " unranked", 1: " best"}
    return [f"run{index}{marks.get(entry.rank, '')}" for index, entry in enumerate(ranking.entries)]


def _table(ranking: Ranking, rows: list[list[str]]) -> str:
    """`rows` holds a header, then a row for each entry."""
    header = "".join(f"<th>{escape(cell)}</th>" for cell in rows[0])
    body = "".join(
        f'<tr class="{css_class}"><td><span class="key"></span></td>'
        f"{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>"
        for css_class, row in zip(_css_classes(ranking), rows[1:], strict=True)
    )
    return f'<div class="scroll"><table><thead><tr><td></td>{header}</tr></thead><tbody>{body}</tbody></table></div>'


def _band_rows(ranking: Ranking) -> list[list[str]]:
    rows = [["run", *_BAND_KEYS]]
    for entry in ranking.entries:
        best = entry.best or {}
        rows.append([entry.run.name, *(f"{best[key]:.2f}" if key in best else "-" for key in _BAND_KEYS)])
    return rows


def _chart(ranking: Ranking, title: str, curve_of: Callable[[Run], dict[float, Record]], key: str) -> str:
    lines = []
    for css_class, entry in zip(_css_classes(ranking), ranking.entries, strict=True):
        run = entry.run
        label = "\n".join([f"run {run.name}", *(f"{name}={run.settings.get(name)}" for name in ranking.differing)])
        points = [(updates, record[key]) for updates, record in curve_of(run).items() if key in record]
        lines.append(Line(label, css_class, points))
    return line_chart(title, lines)
