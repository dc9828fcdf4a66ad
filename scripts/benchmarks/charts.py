"""The benchmarks' bar chart."""

from matplotlib.figure import Figure

_OURS = "#0072b2"
_OTHERS = "#999999"


def speed_chart(panels: dict[str, dict[str, float]], caption: str) -> Figure:
    """A panel for each title, with a bar for each speed-up. Only xentw's are coloured."""
    most_bars = max(len(speed_ups) for speed_ups in panels.values())
    figure = Figure(figsize=(2 + 2.8 * len(panels), 1 + 0.35 * most_bars), layout="constrained")
    for axes, (title, speed_ups) in zip(
        figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False).flat, panels.items(), strict=True
    ):
        colours = [_OURS if name.startswith("xentw") else _OTHERS for name in speed_ups]
        bars = axes.barh(list(speed_ups), list(speed_ups.values()), color=colours)
        axes.bar_label(bars, fmt="%.1fx", padding=3)
        axes.set(title=title, xticks=[], xmargin=0.2, ylim=(most_bars - 0.5, -0.5), frame_on=False)
        axes.tick_params(length=0)
    figure.supxlabel(caption, size="small")
    return figure
