"""Panels of labelled rows, for the charts of the benchmarks and the experiments."""

from statistics import mean

from xentw.sweeps.chart import COLOURS, GREY, RULE, Axis, stroke, svg, text

_TOP, _ROW, _PLOT_WIDTH, _LETTER = 30, 24, 170, 6.6


def panels(
    data: dict[str, dict[str, list[float]]], caption: str, bars: bool = True, highlight: str = "", unit: str = ""
) -> str:
    """An SVG drawing with a panel for each title in `data`, each on its own scale.

    A row is a bar of its values' mean, or a dot for each value. The row named `highlight` has the only coloured bar,
    or a dashed line at its mean among the dots.
    """
    bottom = _TOP + _ROW * max(map(len, data.values()))
    shapes, left, labels = [], 8.0, []
    for title, rows in data.items():
        ys = {label: _TOP + _ROW * (index + 0.5) for index, label in enumerate(rows)}
        start = left
        if bars or list(rows) != labels:
            labels = list(rows)
            left += _LETTER * max(map(len, rows)) + 8
            shapes += [text(left - 8, y, label, "end") for label, y in ys.items()]
        shapes.append(text(((start if bars else left) + left + _PLOT_WIDTH) / 2, 12, title, size=13))
        shapes += _bars(rows, ys, left, highlight, unit) if bars else _dots(rows, ys, left, highlight, bottom)
        left += _PLOT_WIDTH + 28
    width = round(max(left, _LETTER * len(caption)))
    return svg(caption, [*shapes, text(width / 2, bottom + 30, caption)], width, bottom + 44)


def _bars(rows: dict[str, list[float]], ys: dict[str, float], left: float, highlight: str, unit: str) -> list[str]:
    shapes, scale = [], (_PLOT_WIDTH - 30) / max(map(mean, rows.values()))
    for label, y in ys.items():
        end = left + scale * mean(rows[label])
        shapes.append(stroke([(left, y), (end, y)], COLOURS[0] if label == highlight else GREY, 16))
        shapes.append(text(end + 4, y, f"{mean(rows[label]):.1f}{unit}", "start"))
    return shapes


def _dots(rows: dict[str, list[float]], ys: dict[str, float], left: float, highlight: str, bottom: int) -> list[str]:
    to_x = Axis([value for values in rows.values() for value in values], left, left + _PLOT_WIDTH, 0.001)
    shapes = [text(to_x(tick), bottom + 8, f"{tick:g}") for tick in to_x.ticks]
    shapes += [stroke([(left, y), (left + _PLOT_WIDTH, y)], RULE) for y in ys.values()]
    if highlight in rows:
        x = to_x(mean(rows[highlight]))
        shapes.append(stroke([(x, _TOP), (x, bottom)], GREY, dashed=True))
    return shapes + [
        stroke([(to_x(value), y)], f"{COLOURS[0]}99", 8) for label, y in ys.items() for value in rows[label]
    ]
