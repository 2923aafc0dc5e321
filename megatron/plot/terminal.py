"""Draws a chart as text."""

import math
from typing import Any

import numpy as np
import plotext
from rich.console import Console
from rich.text import Text

from megatron.config.errors import UserError
from megatron.config.printable import printable
from megatron.plot.curves import Chart, Floats

#: The terminal's own blue, yellow, green, magenta, cyan and red.
_COLOURS = 4, 3, 2, 5, 6, 1
#: Where there is no colour, as in a pipe, these tell the runs' lines apart.
_LINE_MARKS = "braille", "+", "#", "=", "~", ":"
_POINT_MARKS = "ox*@%&"


def print_chart(chart: Chart, console: Console) -> None:
    """Prints a chart, and below it a legend with each curve's last and lowest value."""
    if not console.encoding.startswith("utf"):
        raise UserError("this terminal is not UTF-8. Set PYTHONIOENCODING=utf-8, or use --output.")
    has_colour = bool(console.color_system) and not console.no_color
    width, height = max(console.width, 40), min(max(console.height - len(chart.curves) - 2, 12), 24)
    scale = np.log10 if chart.is_logarithmic else np.asarray
    plotext.terminal.limit(False, False)
    figure = plotext.figure.clear().theme("colorless").plot_size(width, height)
    runs, legend = list(dict.fromkeys(curve.run for curve in chart.curves)), []
    evaluations = [(curve.run, curve.data) for curve in chart.curves if curve.data]
    for curve in chart.curves:
        number = runs.index(curve.run) % len(_COLOURS)
        mark = "braille" if has_colour else _LINE_MARKS[number]
        if curve.data:
            rivals = [each for each in evaluations if each[0] == curve.run or not has_colour]
            mark = _POINT_MARKS[rivals.index((curve.run, curve.data)) % len(_POINT_MARKS)]
        marker = plotext.marker(mark, pixel=_COLOURS[number])
        signal = figure.signal(curve.x.tolist(), scale(curve.y).tolist(), marker=marker)
        figure.draw(signal if curve.data else signal.lines())
        key = mark.replace("braille", "⠤") * 2, f"color({_COLOURS[number]})"
        legend.append((key, printable(curve.label), curve.summary))

    xs, ys = np.concatenate([(curve.x, curve.y) for curve in chart.curves], axis=1)
    _rule(figure.ruler("x"), xs, width // 12)
    _rule(figure.ruler("y"), ys, height // 3, chart.is_logarithmic)
    figure.title(printable(f"{chart.y_label} by {chart.x_label}"))
    console.print(Text.from_ansi(figure.build().string().rstrip("\n")))
    longest = max(len(label) for _, label, _ in legend)
    for key, label, summary in legend:
        console.print(Text.assemble(" ", key, f" {label:{longest}}  {summary}"))


def _rule(ruler: Any, values: Floats, most_ticks: int, is_logarithmic: bool = False) -> None:
    """Spans the values, with ticks at round numbers. plotext's own are any fractions of a range."""
    low, high = float(values.min()), float(values.max())
    ticks = round_numbers(low, high, most_ticks)
    scale = math.log10 if is_logarithmic else float
    if is_logarithmic and high >= 100 * low:
        powers = round_numbers(scale(low), scale(high), most_ticks)
        ticks = [10**power for power in powers if power == round(power)]
    if scale(low) < scale(high):
        ruler.lim(scale(low), scale(high))
    ruler.ticks([scale(tick) for tick in ticks], [_shown(tick) for tick in ticks])


def round_numbers(low: float, high: float, most_steps: int) -> list[float]:
    """The multiples, from `low` to `high`, of 1, 2 or 5 times a power of ten."""
    if not 1e-300 < (least_step := (high - low) / most_steps) < 1e300:
        return [low]
    unit = 10.0 ** math.floor(math.log10(least_step))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= least_step)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _shown(tick: float) -> str:
    for unit, letter in (1e12, "T"), (1e9, "B"), (1e6, "M"):
        if unit <= abs(tick) < 1000 * unit:
            return f"{tick / unit:.9g}{letter}"
    return f"{tick:.9g}"
