import math
from xml.etree import ElementTree

import matplotlib

from xentw.sweeps import chart

SVG = "{http://www.w3.org/2000/svg}"


def test_a_curve_leaves_out_what_an_axis_cannot_show_and_keeps_its_end():
    long = dict.fromkeys(range(1001), 1.0)
    lines = [
        chart.ChartLine("a", {1: 5, 2: math.nan, 3: 1e308, 4: 3}),
        chart.ChartLine("b", long),
        chart.ChartLine("c", {}),
    ]
    (axes,) = chart.curves_figure("title", lines).axes
    first, second = axes.lines
    assert first.get_xydata().tolist() == [[1, 5], [4, 3]]
    assert first.get_zorder() > second.get_zorder()
    assert len(second.get_xdata()) <= 400
    assert second.get_xdata()[-1] == 1000


def test_a_title_and_a_label_stay_text(recwarn):
    title = r"$\frac{a$ <b> & 日本語 $x^2$"
    with matplotlib.rc_context({"text.usetex": True}):
        element = ElementTree.fromstring(chart.curves_svg(title, [chart.ChartLine("<i>", {1: 2})]))
    assert title in [text.text for text in element.iter(f"{SVG}text")]
    assert [label.text for label in element.iter(f"{SVG}title")] == ["<i>"]
    assert not recwarn.list


def test_the_suffix_names_the_format(tmp_path):
    figure = chart.curves_figure("title", [chart.ChartLine("a", {0: 1, 5: 3})])
    for name, start in {"a.png": b"\x89PNG", "a.pdf": b"%PDF", "a.SVG": b"<?xml"}.items():
        chart.save_figure(figure, tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
