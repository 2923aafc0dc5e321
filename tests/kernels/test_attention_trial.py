"""Choosing attention kernels, with the C++ kernel standing in for a card's."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron.kernels import Heads, Rotary
from megatron.kernels.attention import cases, choice, trial
from megatron.kernels.attention.library import cumulative_lengths
from megatron.kernels.attention.problem import Problem
from megatron.kernels.attention.tiled import TiledAttention
from megatron.kernels.attention.trial import choose_attention
from tests.harness import layout, on_ranks

CUDNN, FLASH, TRITON, OTHER_TILES = choice.NAMES
PLAIN = Problem(torch.device("cpu"), torch.float32, Heads(2, 2, 8, Rotary(8, 1e4)), 3, 330)
MASKED = PLAIN._replace(dropout=0.1, has_documents=True, has_alibi=True)
WINDOWED = PLAIN._replace(window=4096)
ZIGZAG = MASKED._replace(positions=60, window=20, zigzag_rank=1, zigzag_ranks=3)


class Planted(TiledAttention):
    def __init__(self, name, microseconds=0, options=lambda options: options, gradient=None):
        self.name, self.microseconds = name, microseconds
        self._options, self._gradient = options, gradient

    def forward(self, inputs, options):
        return super().forward(inputs, self._options(options))

    def backward(self, grad, inputs, kept, options, into):
        grads = super().backward(grad, inputs, kept, self._options(options), into)
        if self._gradient:
            self._gradient(*grads)
        return grads


def refuse(options):
    raise RuntimeError("out of resource: shared memory")


def chosen(problems, kernels, sum_over_ranks=lambda counts: counts):
    """The names in each problem's ranking, and the notices."""
    with (
        mock.patch.multiple(choice, rankings={}, dropped=set(), candidates=lambda *_: kernels),
        mock.patch.object(trial, "_microseconds", lambda case, kernel: kernel.microseconds),
    ):
        notices = choose_attention(problems, sum_over_ranks)
        return [[each.name for each in choice.rankings[p.variant]] for p in problems], notices


@pytest.mark.parametrize(
    "problem",
    [PLAIN, MASKED, WINDOWED, WINDOWED._replace(soft_cap=50), ZIGZAG],
    ids=["plain", "masked", "window", "cap", "zig-zag"],
)
@pytest.mark.parametrize("backend", ["reference"], indirect=True)
def test_right_kernels_pass_with_room_to_spare(backend, dtype, problem, monkeypatch):
    """The softmax rounds its probabilities and their gradients, as a card's kernels do."""
    monkeypatch.setitem(cases._TOLERANCES, dtype, cases._TOLERANCES[dtype] / 2)
    rounding = choice.SoftmaxAttention()
    rounding.name, rounding.microseconds = FLASH, 0
    result = chosen([problem._replace(dtype=dtype)], [Planted(CUDNN), rounding])
    assert result == ([[CUDNN, FLASH]], [])


@pytest.mark.parametrize(
    "fault",
    [
        {"options": lambda options: options._replace(document_start=None)},
        {
            "options": lambda options: options._replace(
                document_start=options.document_start[[0] * 3]
            )
        },
        {"options": lambda options: options._replace(alibi_slopes=None)},
        {"options": lambda options: options._replace(first_head=0)},
        {"gradient": lambda dq, dk, dv: dk[1, 300, 1].zero_()},
        {"gradient": lambda dq, dk, dv: dv[0, 0, 0, :1].fill_(torch.nan)},
    ],
    ids=["documents", "second sample", "alibi", "dropout", "one key", "nan"],
)
def test_a_wrong_kernel_is_dropped_even_in_bf16(fault):
    problem = MASKED._replace(dtype=torch.bfloat16)
    (ranking,), (notice,) = chosen([problem], [Planted(FLASH, **fault), Planted(TRITON, 50)])
    assert ranking == [TRITON]
    assert notice.startswith("The attention kernel 'FlashAttention' differs from PyTorch's by")


class TopLeft(Planted):
    """It takes the queries for the first positions."""

    def forward(self, inputs, options):
        query, key, value = inputs
        return super().forward((query, *(x[:, : query.shape[1]] for x in (key, value))), options)


def leave_a_past_key(dq, dk, dv):
    dk[:, : min(1, dk.shape[1] - dq.shape[1])] = 1


def overflow_in_the_ranks_own_chunk(dq, dk, dv):
    dq /= dq.shape[1] != ZIGZAG.queries


@pytest.mark.parametrize(
    "kernel",
    [
        TopLeft(FLASH),
        Planted(FLASH, gradient=leave_a_past_key),
        Planted(FLASH, gradient=overflow_in_the_ranks_own_chunk),
    ],
    ids=["top left", "a key that nobody sees", "overflow"],
)
def test_a_kernel_that_is_right_only_for_squares_is_dropped_in_a_zigzag(kernel):
    square, zigzag = (
        each._replace(dtype=torch.bfloat16) for each in (MASKED._replace(window=20), ZIGZAG)
    )
    assert chosen([square], [kernel]) == ([[FLASH]], [])
    assert chosen([square, zigzag], [kernel, Planted(TRITON, 50)])[0] == [[TRITON]] * 2


def test_a_zigzag_is_timed_on_the_ranks_own_chunks():
    shapes = [x.shape[1] for x in cases.case_of(ZIGZAG).run(Planted(FLASH))]
    assert shapes == [10, 10, 20, 20, 10, 10, 50, 50]


def without_window(options):
    return options._replace(window=None)


def one_key_more(options):
    return options._replace(window=options.window and options.window + 1)


@pytest.mark.parametrize("fault", [without_window, one_key_more])
@pytest.mark.parametrize("window", [30, 329, 4096])
def test_a_window_is_a_variant_that_is_checked_however_long_it_is(fault, window):
    problem = PLAIN._replace(dtype=torch.bfloat16)
    kernels = [Planted(FLASH, options=fault), Planted(TRITON, 50)]
    rankings, _ = chosen([problem, problem._replace(window=window)], kernels)
    assert rankings == [[FLASH, TRITON], [TRITON]]


def test_a_soft_cap_is_a_variant_that_is_checked_however_high_it_is():
    problem = PLAIN._replace(dtype=torch.bfloat16)
    uncapped = Planted(FLASH, options=lambda options: options._replace(soft_cap=None))
    rankings, _ = chosen([problem, problem._replace(soft_cap=50)], [uncapped, Planted(TRITON, 50)])
    assert rankings == [[FLASH, TRITON], [TRITON]]


def test_a_window_that_never_hides_a_key_may_be_ignored():
    problem = PLAIN._replace(is_fixed=True, window=PLAIN.positions)
    assert chosen([problem], [Planted(CUDNN, options=without_window)]) == ([[CUDNN]], [])


def test_a_window_is_timed_at_its_own_length():
    windows = []
    kernel = Planted(FLASH, options=lambda options: windows.append(options.window) or options)
    cases.case_of(WINDOWED).run(kernel)
    assert windows == [4096, 4096]


def test_a_kernel_is_named_once_and_the_softmax_is_the_last_resort():
    rankings, (notice,) = chosen([PLAIN, MASKED], [Planted(TRITON, options=refuse)])
    assert rankings == [[], []]
    assert "'Triton' cannot run (RuntimeError: out of resource: shared memory)" in notice


def test_a_backward_pass_is_checked_only_if_the_run_has_one():
    kernels = [Planted(FLASH, gradient=lambda dq, dk, dv: dq.zero_())]
    scoring = PLAIN._replace(has_backward=False)
    assert chosen([scoring], kernels) == ([[FLASH]], [])
    assert chosen([scoring, PLAIN], kernels)[0] == [[], []]


@pytest.mark.parametrize(
    ("times", "winner"), [((0, 0), CUDNN), ((101, 100), CUDNN), ((110, 100), FLASH)]
)
def test_a_later_candidate_must_be_clearly_faster(times, winner):
    (ranking,), _ = chosen([PLAIN], list(map(Planted, choice.NAMES, times)))
    assert ranking[0] == winner


def choose_on_unequal_ranks(job, world):
    if world.rank == 0:
        wrong = Planted(FLASH, 1, gradient=lambda dq, dk, dv: dq.mul_(1.01))
        kernels = [Planted(CUDNN, 1), wrong, Planted(TRITON, 100), Planted(OTHER_TILES, 110)]
    else:
        kernels = [Planted(FLASH, 1), Planted(TRITON, 300), Planted(OTHER_TILES, 150)]
    return chosen([PLAIN], kernels, world.control.all_reduce)


def test_all_ranks_take_one_choice():
    (first, (own,)), (second, (heard,)) = on_ranks(
        choose_on_unequal_ranks, "--train-iters 1", layout(dp=2)
    )
    assert first == second == [[OTHER_TILES, TRITON]]
    assert "'FlashAttention' differs" in own and "'FlashAttention' fails on another rank" in heard


@given(st.integers(1, 9).flatmap(lambda n: st.lists(st.tuples(*[st.booleans()] * n), min_size=1)))
def test_cumulative_lengths_cut_at_each_document_and_sample(rows):
    lengths = []
    for row in rows:
        for column, is_first in enumerate(row):
            lengths += [0] * (is_first or column == 0)
            lengths[-1] += 1
    bounds = cumulative_lengths(torch.tensor(rows))
    assert (bounds.dtype, bounds[0], bounds.diff().tolist()) == (torch.int32, 0, lengths)
