"""Zig-zag attention against float64 attention over the whole sequence, gradients included."""

import dataclasses

import pytest
import torch

from megatron.kernels import AttentionOptions, Heads, Rotary
from megatron.parallel.detours import Echo
from megatron.parallel.group import Group
from megatron.parallel.zigzag import zigzag_attention
from megatron.parallel.zigzag_costs import ZigzagCosts
from megatron.planner.trace import _Census
from tests.harness import layout, on_ranks
from tests.kernels.compare import assert_rounded, exact, randn
from tests.kernels.test_attention import exact_attention, heads_of, make_options, split

EVERYTHING = "dropout documents alibi window cap"


def own_chunks(x, group):
    chunks = x.chunk(2 * group.size, 1)
    return torch.cat([chunks[group.rank], chunks[-1 - group.rank]], 1)


def check(group, features, shape, choice="auto", turned=4, recomputes=False):
    torch.manual_seed(0)
    samples, length, groups, slots, channels = shape
    fused, grad = randn(*shape), randn(samples, length, groups * (slots - 2) * channels)
    options = make_options(features, samples, groups * (slots - 2), length, "cpu")
    leaf = exact(fused).requires_grad_()
    expected = exact_attention(*split(leaf, turned), options).flatten(2)
    expected.backward(exact(grad))
    qkv = own_chunks(fused, group).flatten(2).requires_grad_()
    out = zigzag_attention(qkv, heads_of(fused, turned), options, choice, group, recomputes)
    out.backward(own_chunks(grad, group))
    assert_rounded(out, own_chunks(expected, group), 7)
    assert_rounded(qkv.grad, own_chunks(leaf.grad, group).flatten(2), 7)


def on_each_rank(job, world):
    for features in "", "documents window alibi", EVERYTHING:
        check(world.dp_group, features, (2, 6 * 23, 2, 4, 8))
    check(world.dp_group, EVERYTHING, (1, 6, 1, 3, 8), "softmax", 0, recomputes=True)
    check(world.tp_group, EVERYTHING, (1, 6, 1, 3, 8))


def test_three_real_ranks_give_what_one_process_gives():
    on_ranks(on_each_rank, f"--train-iters 1 --global-batch-size 6 {layout(dp=3)}")


class Noted(Echo):
    """It notes each message's kind and size, and holds a sum's terms until it is awaited."""

    def __init__(self, group):
        super().__init__(group)
        self.messages = []

    def start_all_gathers(self, flats, owns):
        self.messages.append(("all-gather", sum(x.nbytes for x in flats)))
        return super().start_all_gathers(flats, owns)

    def start_reduce_scatters(self, flats, owns):
        self.messages.append(("reduce-scatter", sum(x.nbytes for x in flats)))
        super().start_reduce_scatters(flats, owns)
        return list(flats).clear


def lone_rank(rank, ranks):
    return dataclasses.replace(Group(rank, ranks), transport=Noted(Group(rank, ranks)))


@pytest.mark.parametrize("choice", ["auto", "softmax"])
@pytest.mark.parametrize(
    ("samples", "rank", "ranks", "window", "recomputes"),
    [(1, 0, 2, None, False), (2, 0, 4, None, True), (2, 3, 4, 100, False)],
)
def test_the_declared_costs_are_those_of_a_trace(choice, samples, rank, ranks, window, recomputes):
    group, heads = lone_rank(rank, ranks), Heads(2, 4, 64, Rotary(64, 1e4))
    call = heads, AttentionOptions(0.1, window=window), choice, group, recomputes
    leaf = torch.empty(samples, 1024 // ranks, 12 * 64, dtype=torch.bfloat16, device="meta")
    zigzag_attention(leaf, *call)  # It builds the rotary tables.
    with _Census() as forward:
        zigzag_attention(leaf.clone(), *call)
    group.transport.messages.clear()
    with _Census() as both:
        out = zigzag_attention(leaf.requires_grad_(), *call)
        kept, both.peak = both.now - out.nbytes, 0
        out.backward(torch.empty_like(out))

    costs = ZigzagCosts(heads, group, samples, 1024, 2)
    declared = costs.footprint(call[1], "tiled" if choice == "auto" else choice, False, recomputes)
    assert declared[0] == pytest.approx(kept, rel=0.03)
    assert declared[1] == pytest.approx(forward.peak, rel=0.05)
    assert declared[2] == pytest.approx(both.peak, rel=0.1)
    assert [each[1:] for each in costs.messages(trains=True)] == group.transport.messages


@pytest.mark.parametrize(("held", "length", "words"), [(5, 10, "two equal"), (4, 4, "of 8 pos")])
def test_positions_that_are_not_two_chunks_of_the_whole_are_refused(held, length, words):
    options = AttentionOptions(1, document_start=torch.zeros(1, length, dtype=torch.int32))
    with pytest.raises(ValueError, match=words):
        zigzag_attention(randn(1, held, 6), Heads(1, 1, 2), options, "auto", lone_rank(0, 2))
