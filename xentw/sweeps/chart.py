"""The one way to draw: SVG, which needs no plotting library. matplotlib only converts a drawing to other formats."""

import io
import math
from dataclasses import dataclass
from html import escape
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
from matplotlib.figure import Figure

from xentw import files

Points = list[tuple[float, float]]

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b52c7", "#8c6d31")
GREY, RULE = "#999999", "#88888844"
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 394, 32, 240
_MAX_POINTS = 400
_MAX_MAGNITUDE = 1e30  # Past this a run has diverged, and the axis arithmetic would overflow.


@dataclass(frozen=True)
class Line:
    label: str
    points: Points
    colour: str = COLOURS[0]
    dashed: bool = False


class Axis:
    """Maps values to pixels, between round ticks that enclose them."""

    def __init__(self, values: list[float], start: float, end: float, least_step: float, log: bool = False) -> None:
        self._spread = math.log10 if log else float
        low, high = self._spread(min(values)), self._spread(max(values))
        rough = max((high - low) / 5, abs(high) * 1e-4, least_step if high > low and not log else 1)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
        first = math.floor(low / step)
        marks = [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
        self.ticks = [10**mark for mark in marks] if log else marks
        self._start, self._least, self._scale = start, marks[0], (end - start) / (marks[-1] - marks[0])

    def __call__(self, value: float) -> float:
        return self._start + (self._spread(value) - self._least) * self._scale


def stroke(points: Points, colour: str, width: float = 1, dashed: bool = False) -> str:
    """A line through the points, or a dot of that width at a single one."""
    cap = "butt" if len(points) > 1 else "round"
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points * (1 if len(points) > 1 else 2))
    pen = f'stroke="{colour}" stroke-width="{width}" stroke-linecap="{cap}"' + ' stroke-dasharray="5 3"' * dashed
    return f'<polyline points="{path}" fill="none" {pen}/>'


def text(x: float, y: float, words: str, anchor: str = "middle", size: int = 11) -> str:
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'


def svg(title: str, shapes: list[str], width: int, height: int) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" role="img"'
        f' aria-label="{escape(title)}" fill="currentColor" style="background:#fff;color:#222">{"".join(shapes)}</svg>'
    )


def line_chart(title: str, lines: list[Line], across: str = "updates", log_x: bool = False, log_y: bool = False) -> str:
    """Earlier lines are on top, and a dot ends each. Empty when there is nothing to draw."""
    least_x, least_y = (0 if log else -_MAX_MAGNITUDE for log in (log_x, log_y))
    drawn = []
    for line in reversed(lines):
        if points := [(x, y) for x, y in line.points if least_x < x < _MAX_MAGNITUDE and least_y < y < _MAX_MAGNITUDE]:
            # Even steps along a logarithmic axis would skip its first decades.
            drawn.append((line, points if log_x else points[: -1 : 1 + len(points) // _MAX_POINTS] + points[-1:]))
    if not drawn:
        return ""
    to_x = Axis([x for _, points in drawn for x, _ in points], _LEFT, _RIGHT, 1, log_x)
    to_y = Axis([y for _, points in drawn for _, y in points], _BOTTOM, _TOP, 0.001, log_y)
    shapes = [text(210, 10, title, size=14), text((_LEFT + _RIGHT) / 2, _BOTTOM + 30, across)]
    shapes += [text(to_x(tick), _BOTTOM + 13, f"{tick:,.9g}") for tick in to_x.ticks]
    for tick, y in zip(to_y.ticks, map(to_y, to_y.ticks), strict=True):
        shapes += [stroke([(_LEFT, y), (_RIGHT, y)], RULE), text(_LEFT - 6, y, f"{tick:g}", "end")]
    for line, points in drawn:
        pixels = [(to_x(x), to_y(y)) for x, y in points]
        curve = stroke(pixels, line.colour, 1.6, line.dashed) + stroke(pixels[-1:], line.colour, 7)
        shapes.append(f"<g><title>{escape(line.label)}</title>{curve}</g>")
    return svg(title, shapes, 420, 280)


def figure_bytes(figure: Figure, suffix: str) -> bytes:
    """The contents of an image file with that suffix, such as .svg, .png or .pdf. In SVG, text stays text."""
    kind = suffix.removeprefix(".").lower() or "png"
    image = io.BytesIO()
    # Without a date and with fixed names for its parts, the same figure always gives the same SVG.
    metadata = dict.fromkeys(("Date", "Creator", "Format", "Type")) if kind == "svg" else None
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "xentw"}):
        figure.savefig(image, format=kind, dpi=180, metadata=metadata)
    return image.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` in the format that the suffix of `path` names."""
    files.write_bytes(path, figure_bytes(figure, path.suffix))


def image_bytes(drawing: str, suffix: str) -> bytes:
    """The contents of a file with that suffix, such as .svg, .png or .pdf."""
    if suffix.lower() == ".svg":
        return drawing.encode()

    root = ElementTree.fromstring(drawing)
    width, height = map(float, root.attrib["viewBox"].split()[2:])
    figure, image = Figure(figsize=(width / 72, height / 72), dpi=180), io.BytesIO()
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0), frameon=False, xticks=[], yticks=[])
    for shape, words in ((element.attrib, element.text or "") for element in root.iter()):
        if "points" in shape:
            xs, ys = zip(*(map(float, point.split(",")) for point in shape["points"].split()), strict=True)
            style = "o" if shape["stroke-linecap"] == "round" else "--" if "stroke-dasharray" in shape else "-"
            size = float(shape["stroke-width"])
            axes.plot(xs, ys, style, color=shape["stroke"], lw=size, ms=size, mew=0, solid_capstyle="butt")
        elif "font-size" in shape:
            side = {"start": "left", "middle": "center", "end": "right"}[shape["text-anchor"]]
            axes.text(float(shape["x"]), float(shape["y"]), words, ha=side, size=shape["font-size"], parse_math=False)
    figure.savefig(image, format=suffix.removeprefix(".") or "png")
    return image.getvalue()
