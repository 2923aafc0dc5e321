"""Draws charts to an image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.config.printable import printable
from megatron.data.images import new_figure, save_figure
from megatron.plot.curves import Chart, Curve


def save_charts(charts: Sequence[Chart], path: Path) -> None:
    """Writes the charts one above the other. All the curves of a run have one colour."""
    figure = new_figure(9, 1.5 + 3.5 * len(charts), layout="constrained")
    runs = list(dict.fromkeys(curve.run for chart in charts for curve in chart.curves))
    panels = figure.subplots(len(charts), sharex=True, squeeze=False)[:, 0]
    for chart, axes in zip(charts, panels, strict=True):
        groups = list(dict.fromkeys(curve.data for curve in chart.curves if curve.data))
        lines = []
        for curve in chart.curves:
            colour = f"C{runs.index(curve.run)}"
            lines += axes.plot(curve.x, curve.y, color=colour, **_style(curve, groups))
        axes.legend(lines, [_literal(curve.label) for curve in chart.curves], fontsize=9)
        axes.set_ylabel(_literal(chart.y_label))
        axes.set_yscale("log" if chart.is_logarithmic else "linear")
        axes.grid(alpha=0.3)
    panels[-1].set_xlabel(charts[-1].x_label)
    save_figure(figure, path)


def _style(curve: Curve, groups: Sequence[str]) -> dict[str, Any]:
    if curve.data is None:
        return {"linewidth": 1, "alpha": 0.7, "marker": "." * (len(curve.x) == 1)}
    return {
        "linestyle": "--" if len(curve.x) > 1 else "",
        "linewidth": 1,
        "marker": "o*s^Dv"[groups.index(curve.data) % 6],
        "markevery": 1 if len(curve.x) <= 60 else 0.02,
        "markersize": 5 if len(curve.x) > 1 else 10,
        "markeredgecolor": "black",
        "markeredgewidth": 0.5,
        "zorder": 3,
    }


def _literal(text: str) -> str:
    """matplotlib reads what stands between dollar signs as a formula."""
    return printable(text).encode(errors="backslashreplace").decode().replace("$", r"\$")
