import io
import math
from xml.etree import ElementTree

import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from xentw.sweeps import chart


def strokes(drawing, colour):
    shapes = [shape.attrib for shape in ElementTree.fromstring(drawing).iter()]
    paths = [shape["points"].split() for shape in shapes if shape.get("stroke", "").startswith(colour)]
    return [[tuple(map(float, point.split(","))) for point in path] for path in paths]


def test_logarithmic_axes_space_decades_evenly_and_leave_out_what_they_cannot_show():
    points = [(0, 5), (1, 100), (10, 10), (50, 0), (60, math.nan), (100, 1)]
    drawing = chart.line_chart("$<t>", [chart.Line("a", points)], log_x=True, log_y=True)
    curve, _ = strokes(drawing, chart.COLOURS[0])
    assert curve == [(52, 32), (223, 136), (394, 240)]
    assert {"$<t>", "1", "10", "100"} <= set(ElementTree.fromstring(drawing).itertext())


def test_a_png_shows_each_shape_where_the_svg_has_it():
    drawing = chart.line_chart("$_$", [chart.Line("a", [(0, 1), (5, 3), (10, 2)])])
    pixels = imread(io.BytesIO(chart.image_bytes(drawing, ".png")))
    scale = pixels.shape[1] / 420
    (first, second, last), _ = strokes(drawing, chart.COLOURS[0])
    for x, y in (((first[0] + second[0]) / 2, (first[1] + second[1]) / 2), (last[0] + 2, last[1])):
        assert pixels[int(y * scale), int(x * scale), :3] == pytest.approx(to_rgb(chart.COLOURS[0]), abs=0.02)
    assert pixels[: int(18 * scale), :, :3].min() == 0  # The title.
    assert chart.image_bytes(drawing, ".pdf").startswith(b"%PDF")
    assert chart.image_bytes(drawing, ".SVG") == drawing.encode()
