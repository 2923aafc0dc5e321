"""From metrics files to charts of a few thousand points."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatron.config.errors import UserError
from megatron.config.plot import PlotConfig
from megatron.config.plural import counted
from megatron.plot.rows import Table, evaluated_on, find_files, read_table

Floats = NDArray[np.float64]

_AXIS_KEYS = {
    "iteration": "iteration",
    "samples": "consumed_samples",
    "tokens": "consumed_tokens",
    "hours": "seconds",
}
#: More than an image has columns of pixels.
_BUCKETS = 2000
_LISTED_KEYS = 40
#: An axis beyond this would overflow.
_LARGEST = 1e300


@dataclass(frozen=True)
class Curve:
    """One metric of one run, in training or on some held-out data."""

    run: str
    #: valid, test or a group, or None for training.
    data: str | None
    x: Floats
    y: Floats
    #: The last and the lowest value, in words.
    summary: str

    @property
    def label(self) -> str:
        return f"{self.run} {self.data}" if self.data else self.run


@dataclass
class Chart:
    """The curves of one metric."""

    metric: str
    x_label: str
    y_label: str
    is_logarithmic: bool
    curves: list[Curve] = field(default_factory=list)


def make_charts(config: PlotConfig) -> tuple[list[Chart], list[str]]:
    """A chart for each metric, and what the user should be told about the files."""
    mean = f" (mean of {config.smoothing})" * (config.smoothing > 1)
    charts = [Chart(key, config.x_axis, key + mean, config.log_scale) for key in config.metrics]
    notices, keys = [], set()
    for run, path in find_files(config.runs).items():
        table = read_table(path, {*config.metrics, _AXIS_KEYS[config.x_axis]})
        x = _x_values(table, path, config)
        for chart in charts:
            curves = _curves(run, table, x, chart.metric, config)
            table.notices += [] if curves else [f"There is no {chart.metric} to draw."]
            chart.curves += curves
        notices += [f"{path}: {notice}" for notice in table.notices]
        keys |= table.keys
    for chart in (chart for chart in charts if not chart.curves):
        if not any(key == chart.metric or evaluated_on(key, chart.metric) for key in keys):
            known = ", ".join(sorted(keys)[:_LISTED_KEYS])
            raise UserError(f"no run has the --metric {chart.metric}. Use one of: {known}.")
        kind = "positive" if config.log_scale else "finite"
        raise UserError(
            f"no run has a {kind} {chart.metric} from iteration {config.from_iteration} on. "
            "Choose another --metric or --from-iteration."
        )
    return charts, notices


def _x_values(table: Table, path: Path, config: PlotConfig) -> Floats:
    """Each row's place on the horizontal axis."""
    key, x = _AXIS_KEYS[config.x_axis], np.full_like(table.columns["iteration"].values, np.nan)
    if key not in table.columns:
        raise UserError(f"{path} has no {key}. Choose another --x-axis.")
    x[table.columns[key].rows] = table.columns[key].values
    if missing := int((~np.isfinite(x)).sum()):
        table.notices.append(f"Left out {counted(missing, 'row')} without {key}.")
    return np.where(np.isfinite(x), np.nancumsum(x) / 3600, np.nan) if key == "seconds" else x


def _curves(run: str, table: Table, x: Floats, metric: str, config: PlotConfig) -> list[Curve]:
    curves, iterations = [], table.columns["iteration"].values
    # Training comes first, then validation, then the test.
    for key in sorted(table.columns, key=lambda k: (k != metric, k.startswith("test/"), k)):
        if not ((data := evaluated_on(key, metric)) or key == metric):
            continue
        rows, values = table.columns[key]
        is_shown = (iterations[rows] >= config.from_iteration) & np.isfinite(x[rows])
        is_good = (abs(values) < _LARGEST) & ((values > 0) | (not config.log_scale))
        if bad := int((is_shown & ~is_good).sum()):
            kind = "a positive number" if config.log_scale else "finite"
            first = iterations[rows[is_shown & ~is_good][0]]
            table.notices.append(
                f"{key} is not {kind} in {counted(bad, 'row')}, first at iteration {first:.0f}."
            )
        rows, y, is_shown = rows[is_good], values[is_good], is_shown[is_good]
        if not is_shown.any():
            continue
        y = y if data else moving_mean(y, config.smoothing)
        rows, y = rows[is_shown], y[is_shown]
        kept = extremes(y, _BUCKETS)
        curves.append(Curve(run, data, x[rows[kept]], y[kept], _summary(iterations[rows], y)))
    return curves


def _summary(iterations: Floats, y: Floats) -> str:
    last = f"{y[-1]:.5g} at iteration {iterations[-1]:.0f}"
    lowest = f", lowest {y.min():.5g} at {iterations[y.argmin()]:.0f}"
    return last + lowest * bool(y.min() < y[-1])


def moving_mean(values: Floats, window: int) -> Floats:
    """The mean of each value and those before it, `window` in all where there are so many.

    Each sum is the tail of one block plus the head of the next. A running sum over all would lose
    every later digit to one huge spike.
    """
    count = len(values)
    window = min(window, count)
    blocks = np.pad(values, (0, -count % window)).reshape(-1, window)
    sums = blocks.cumsum(axis=1)
    sums[1:, :-1] += blocks[:-1, :0:-1].cumsum(axis=1)[:, ::-1]
    return sums.ravel()[:count] / np.minimum(np.arange(1, count + 1), window)


def extremes(values: Floats, buckets: int) -> NDArray[np.int64]:
    """The places of both ends, and of each bucket's least and greatest value, so spikes stay."""
    count, size = len(values), -(-len(values) // buckets)
    blocks = np.pad(values, (0, -count % size), mode="edge").reshape(-1, size)
    starts = np.arange(0, count, size)
    places = [0, count - 1], starts + blocks.argmin(axis=1), starts + blocks.argmax(axis=1)
    return np.unique(np.concatenate(places))
