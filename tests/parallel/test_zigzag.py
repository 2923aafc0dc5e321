"""Zig-zag attention against float64 attention over the whole sequence, gradients included."""

import torch

from megatron.parallel.zigzag import zigzag_attention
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


def test_three_real_ranks_give_what_one_process_gives():
    on_ranks(on_each_rank, f"--train-iters 1 --global-batch-size 6 {layout(dp=3)}")
