"""A line chart as inline SVG, so that the report needs no plotting library and no script."""

import math
from dataclasses import dataclass
from html import escape

_WIDTH, _HEIGHT = 420, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 404, 10, 220
_MAX_POINTS = 400
_MAX_MAGNITUDE = 1e30  # Past this a run has diverged, and the axis arithmetic would overflow.


@dataclass(frozen=True)
class Line:
    label: str
    css_class: str
    points: list[tuple[float, float]]


class _Axis:
    """Maps values to pixels, between round ticks that enclose them."""

    def __init__(self, values: list[float], start: float, end: float, least_step: float) -> None:
        low, high = min(values), max(values)
        rough = max((high - low) / 5, abs(high) * 1e-4, least_step if high > low else 1)
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
        first = math.floor(low / step)
        self.ticks = [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
        self._start, self._scale = start, (end - start) / (self.ticks[-1] - self.ticks[0])

    def pixel(self, value: float) -> str:
        return f"{self._start + (value - self.ticks[0]) * self._scale:.1f}"


def line_chart(title: str, lines: list[Line]) -> str:
    """A figure of values against updates, with earlier lines on top. Empty when there is nothing to draw."""
    drawn = [(line, points) for line in lines if (points := _drawable(line.points))]
    if not drawn:
        return ""
    across = _Axis([x for _, points in drawn for x, _ in points], _LEFT, _RIGHT, least_step=1)
    up = _Axis([y for _, points in drawn for _, y in points], _BOTTOM, _TOP, least_step=0.001)
    parts = [f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 4}" text-anchor="middle">updates</text>']
    for tick in across.ticks:
        parts.append(f'<text x="{across.pixel(tick)}" y="{_BOTTOM + 17}" text-anchor="middle">{tick:g}</text>')
    for tick in up.ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {up.pixel(tick)}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{up.pixel(tick)}" dy="4" text-anchor="end">{tick:g}</text>')
    for line, points in reversed(drawn):
        path = " ".join(f"{across.pixel(x)},{up.pixel(y)}" for x, y in points)
        last_x, last_y = points[-1]  # The dot also shows a line of one point.
        parts.append(
            f'<g class="line {line.css_class}"><title>{escape(line.label)}</title><polyline points="{path}"/>'
            f'<circle cx="{across.pixel(last_x)}" cy="{up.pixel(last_y)}" r="3"/></g>'
        )
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg></figure>'
    )


def _drawable(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    points = [(x, y) for x, y in points if abs(x) < _MAX_MAGNITUDE and abs(y) < _MAX_MAGNITUDE]
    stride = 1 + len(points) // _MAX_POINTS
    return points[:-1:stride] + points[-1:]
