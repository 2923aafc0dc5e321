import json
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.cli import main
from megatron.config.plot import PlotConfig
from megatron.plot.curves import extremes, make_charts, moving_mean
from megatron.plot.terminal import round_numbers

NUMBERS = st.lists(st.floats(0, 10) | st.just(1e30), min_size=1, max_size=40)


def row(n, **more):
    values = {"iteration": n, "consumed_samples": 8 * n, "loss": 10 / n, "seconds": 900}
    return json.dumps(values | ({"valid/loss": 11 / n} if n % 2 == 0 else {}) | more) + "\n"


def write(path, text=None):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text or "".join(map(row, range(1, 6))), newline="")
    return path


def points(*runs, **flags):
    [chart], notices = make_charts(PlotConfig(runs=runs, **flags))
    return {c.data or c.run: list(zip(c.x, c.y, strict=True)) for c in chart.curves}, notices


@given(NUMBERS, st.integers(1, 50))
def test_the_moving_mean_is_that_of_each_window(values, window):
    means = [statistics.fmean(values[max(0, n - window) : n]) for n in range(1, len(values) + 1)]
    assert moving_mean(np.array(values), window).tolist() == pytest.approx(means)


@given(NUMBERS, st.integers(1, 8))
def test_thinning_keeps_the_ends_and_the_spikes(values, buckets):
    kept = extremes(np.array(values), buckets).tolist()
    assert {0, len(values) - 1, np.argmax(values), np.argmin(values)} <= set(kept)
    assert len(kept) <= 2 * buckets + 2 and kept == sorted(kept)


@given(st.floats(-1e6, 1e6), st.floats(1e-3, 1e9), st.integers(3, 12))
def test_ticks_lie_in_their_range(low, span, most):
    ticks = round_numbers(low, low + span, most)
    assert 1 <= len(ticks) <= most + 1
    assert low - span / 1e3 <= ticks[0] <= ticks[-1] <= low + span * 1.001


@given(iterations=st.lists(st.integers(1, 9), min_size=1, max_size=20))
def test_a_restart_replaces_all_that_it_went_back_behind(tmp_path_factory, iterations):
    standing = []
    for attempt, n in enumerate(iterations):
        standing = [*(each for each in standing if each[0] < n), (n, attempt)]
    text = "".join(row(n, loss=attempt) for attempt, n in enumerate(iterations))
    path = write(tmp_path_factory.getbasetemp() / "restarted", text)
    assert points(path)[0][str(path)] == standing


def test_axes_smoothing_and_range(tmp_path):
    path = write(tmp_path / "m")
    curves, _ = points(path, x_axis="hours", smoothing=2, from_iteration=4)
    assert curves == {str(path): [(1, (10 / 3 + 2.5) / 2), (1.25, 2.25)], "valid": [(1, 2.75)]}
    assert points(path, x_axis="samples")[0]["valid"] == [(16, 5.5), (32, 2.75)]


def test_a_damaged_and_unfinished_file(tmp_path):
    lines = row(1), "\n", row(2, loss=None), row(3)[:20] + "\n", "[1]\n", row(5), row(6)[:-9]
    path = write(tmp_path / "m", "\ufeff" + "".join(lines).replace("\n", "\r\n"))
    assert points(path) == (
        {str(path): [(1, 10), (5, 2)], "valid": [(2, 5.5)]},
        [
            f"{path}: Left out 2 lines without a whole row.",
            f"{path}: loss is not finite in 1 row, first at iteration 2.",
        ],
    )


def test_folders_in_the_terminal(tmp_path, capsys):
    write(tmp_path / "old/log")
    write(tmp_path / "old/log.superseded")
    write(tmp_path / "old/corpus.jsonl", '{"text": "iteration"}\n')
    write(tmp_path / "\x1b[2J/log", row(1, loss=4) + row(3))
    main(["plot", "--metric", "loss", f"{tmp_path}/old", f"{tmp_path}/\x1b[2J"])
    title, _, top, *rest = capsys.readouterr().out.splitlines()
    assert title.strip() == "loss by iteration" and top.startswith("10┤") and top[3] != " "
    assert [" ".join(line.split()) for line in rest[-4:]] == [
        "1 2 3 4 5",
        "⠤⠤ old 2 at iteration 5",
        "oo old valid 2.75 at iteration 4",
        r"++ \x1b[2J 3.3333 at iteration 3",
    ]


def test_an_image_is_replaced_only_on_request(tmp_path):
    image = tmp_path / "curves.svg"
    plot = ["plot", str(write(tmp_path / r"$\nothing$")), "--output", str(image)]
    main([*plot, "--metric", "loss,seconds"])
    assert "<!-- seconds -->" in image.read_text() and "valid -->" in image.read_text()
    with pytest.raises(SystemExit, match="--overwrite"):
        main(plot)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (None, "--metric los", "Use one of: consumed_samples, iteration, loss"),
        (None, "--x-axis tokens", "has no consumed_tokens"),
        (None, "--from-iteration 9", "from iteration 9 on"),
        (None, "--output a.gif", "must end in"),
        (row(1, loss=None), "", "no run has a finite loss"),
        (" iteration 1/ 2 | lm loss: 3\n", "", "holds no row"),
        pytest.param("[" * 2**21, "", "over 1 MB", id="long"),
    ],
)
def test_what_cannot_be_drawn_is_named(tmp_path, text, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["plot", str(write(tmp_path / "m", text)), *flags.split()])
