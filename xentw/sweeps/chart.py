"""Charts, drawn with matplotlib."""

import io
import warnings
from dataclasses import dataclass
from html import escape
from pathlib import Path

import matplotlib
import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xentw import files
from xentw.sweeps.terminal import printable

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7b52c7", "#8c6d31")
GREY = "#999999"
_MAX_POINTS = 400
_MAX_MAGNITUDE = 1e30  # Past this a run has diverged, and the axis arithmetic would overflow.


@dataclass(frozen=True)
class ChartLine:
    label: str
    values: dict[float, float]  # by the number of updates
    colour: str = COLOURS[0]
    dashed: bool = False


def figure_bytes(figure: Figure, suffix: str) -> bytes:
    """The contents of an image file with that suffix, such as .svg, .png or .pdf. In SVG, text stays text.

    >>> figure_bytes(Figure(), ".pdf")[:4]
    b'%PDF'
    """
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


def curves_figure(title: str, lines: list[ChartLine]) -> Figure | None:
    """`lines` against the updates, with earlier ones on top and a dot at each end. None if there is nothing to draw.

    >>> curves_figure("loss", [ChartLine("run 0", {10: float("nan")})]) is None
    True
    """
    figure = Figure(figsize=(5.6, 3.7), facecolor="none")
    axes = figure.add_axes((0.12, 0.14, 0.82, 0.76), frame_on=False)
    for index, line in enumerate(lines):
        if values := _drawable(line.values):
            axes.plot(
                list(values),
                list(values.values()),
                color=line.colour,
                linestyle="--" if line.dashed else "-",
                marker="o",
                markevery=[len(values) - 1],
                zorder=len(lines) - index + 2,  # The grid is at 1.5.
                gid=_line_name(index),
            )
    if not axes.lines:
        return None
    axes.set_title(printable(title), parse_math=False)
    axes.set_xlabel("updates")
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
    axes.ticklabel_format(useOffset=False)
    axes.tick_params(length=0)
    axes.grid(axis="y", color=GREY, alpha=0.3)
    return figure


def curves_svg(title: str, lines: list[ChartLine]) -> str:
    """`curves_figure` as an element for an HTML page, where pointing at a line shows its label. It may be empty."""
    # A user's own style could send the text through TeX.
    with matplotlib.style.context("default"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # The browser draws the text, with its own fonts.
        figure = curves_figure(title, lines)
        if figure is None:
            return ""
        document = figure_bytes(figure, ".svg").decode()
    element = document[document.index("<svg") :]
    for index, line in enumerate(lines):
        group = f'<g id="{_line_name(index)}">'
        element = element.replace(group, f'<g class="curve"><title>{escape(line.label)}</title>')
    return element


def _line_name(index: int) -> str:
    return f"curve-{index}"


def _drawable(values: dict[float, float]) -> dict[float, float]:
    """Evenly spaced points, and the last one, of those that an axis can show."""
    updates = [x for x, y in values.items() if abs(x) < _MAX_MAGNITUDE and abs(y) < _MAX_MAGNITUDE]
    step = 1 + len(updates) // _MAX_POINTS
    return {x: values[x] for x in updates[::step] + updates[-1:]}
