import math
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode

from megatron.kernels import AttentionOptions, self_attention
from megatron.kernels.attention.choice import kernel_for
from tests.kernels.compare import assert_rounded, assert_same_function, exact, randn
from tests.kernels.test_attention import (
    FEATURES,
    check_self_attention,
    exact_attention,
    heads_of,
    make_options,
)


class Attention(torch.autograd.Function):
    """A kernel's two passes, over separate queries, keys and values."""

    @staticmethod
    def forward(ctx, query, key, value, options, backend):
        inputs = query, key, value
        kernel = kernel_for(inputs, options, backend)
        kept = kernel.forward(inputs, options)
        ctx.backward_of = lambda grad: kernel.backward(grad, inputs, kept, options, None)
        return kept[0].clone()

    @staticmethod
    def backward(ctx, grad):
        return *ctx.backward_of(grad.contiguous()), None, None


attention = Attention.apply


def make_inputs(samples, queries, keys, heads, groups, channels, dtype=torch.float32):
    query = randn(samples, queries, heads, channels, dtype=dtype)
    return query, *(randn(samples, keys, groups, channels, dtype=dtype) for _ in range(2))


def check_attention(inputs, options, backend="auto"):
    assert_same_function(
        lambda *inputs: attention(*inputs, options, backend),
        lambda *inputs: exact_attention(*inputs, options),
        *inputs,
        roundings=4,
    )


def results(inputs, options, grad):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attention(*leaves, options, "auto")
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


@pytest.mark.parametrize("features", [*FEATURES, f"cap {FEATURES[-1]}"])
def test_every_mask(each_set, dtype, features):
    options = make_options(features, 2, 4, 151, "cpu")
    check_attention(make_inputs(2, 151, 151, 4, 2, 10, dtype), options)


@pytest.mark.parametrize("features", FEATURES)
def test_one_query(each_set, dtype, features):
    options = make_options(features, 2, 4, 151, "cpu")
    check_attention(make_inputs(2, 1, 151, 4, 2, 21, dtype), options)


@pytest.mark.parametrize("features", [FEATURES[0], FEATURES[-1]])
@pytest.mark.parametrize(
    ("positions", "channels"), [(2, 3), (33, 1), (64, 64), (65, 17), (97, 131), (256, 16)]
)
def test_any_length_and_head_size(each_set, features, positions, channels):
    options = make_options(features, 1, 2, positions, "cpu")._replace(scale=channels**-0.5)
    check_attention(make_inputs(1, positions, positions, 2, 2, channels), options)


@pytest.mark.parametrize("features", [FEATURES[0], FEATURES[-1]])
@pytest.mark.parametrize(("queries", "keys"), [(1, 70), (5, 66), (64, 128), (71, 190)])
@pytest.mark.parametrize("backend", ["auto", "softmax"])
def test_fewer_queries_are_the_last_positions(each_set, backend, features, queries, keys):
    options = make_options(features, 2, 3, keys, "cpu")
    check_attention(make_inputs(2, queries, keys, 3, 1, 12), options, backend)


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: torch.stack([x, x, x], 3)[:, :, :, 1],
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    ],
    ids=["fused", "heads_first"],
)
def test_strides_change_no_bit(layout):
    inputs, grad = make_inputs(2, 70, 70, 4, 2, 20), randn(2, 70, 4, 20)
    actual = results(map(layout, inputs), AttentionOptions(0.3), layout(grad))
    assert all(map(torch.equal, actual, results(inputs, AttentionOptions(0.3), grad)))


@pytest.mark.parametrize(("groups", "threads"), [(1, 2), (1, 4), (3, 2)])
@pytest.mark.parametrize("queries", [333, 270])
def test_the_thread_count_changes_no_bit(each_set, groups, threads, queries):
    options = make_options(FEATURES[-1], 1, 3, 333, "cpu")
    inputs, grad = make_inputs(1, queries, 333, 3, groups, 9), randn(1, queries, 3, 9)
    alone = results(inputs, options, grad)
    torch.set_num_threads(threads)
    assert all(map(torch.equal, results(inputs, options, grad), alone))


def test_a_shard_of_samples_and_heads_has_the_bits_of_the_whole(each_set):
    options = make_options(FEATURES[-1], 2, 4, 100, "cpu")
    inputs, grad = make_inputs(2, 100, 100, 4, 4, 8), randn(2, 100, 4, 8)
    shard = slice(1, 2), slice(None), slice(2, 4)
    shard_options = options._replace(
        dropout=options.dropout._replace(first_sample=options.dropout.first_sample + 1),
        first_head=options.first_head + 2,
        document_start=options.document_start[1:],
        alibi_slopes=options.alibi_slopes[2:],
    )
    actual = results([x[shard] for x in inputs], shard_options, grad[shard])
    assert all(map(torch.equal, actual, [x[shard] for x in results(inputs, options, grad)]))


def test_tiles_outside_the_document_are_never_read(each_set):
    query, key, value = make_inputs(1, 192, 192, 1, 1, 8)
    options = AttentionOptions(
        0.3, document_start=(torch.arange(192).int() // 64 * 64).unsqueeze(0)
    )
    expected = exact_attention(*map(exact, (query, key, value)), options)
    value[:, :64] = value[:, 128:] = math.nan
    assert_rounded(attention(query, key, value, options, "auto")[:, 64:128], expected[:, 64:128])


def test_huge_scores_pick_one_key(each_set):
    inputs, options = make_inputs(1, 140, 140, 1, 1, 4), AttentionOptions(scale=1e6)
    assert_rounded(
        attention(*inputs, options, "auto"), exact_attention(*map(exact, inputs), options)
    )


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_overflow_stays_visible_and_does_not_linger(each_set, dtype, bad):
    inputs, grad = make_inputs(1, 70, 70, 1, 1, 5, dtype), randn(1, 70, 1, 5, dtype=dtype)
    before = results(inputs, AttentionOptions(1), grad)
    query = inputs[0].clone()
    query[0, 40, 0, 2] = bad
    out, *grads = results([query, *inputs[1:]], AttentionOptions(1), grad)
    assert out[0, :, 0].isnan().any(-1).tolist() == [row == 40 for row in range(70)]
    assert all(grad.isnan().any() for grad in grads)
    assert all(map(torch.equal, results(inputs, AttentionOptions(1), grad), before))


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("turned", [0, 6])
@pytest.mark.parametrize(("groups", "sharing"), [(3, 1), (2, 2), (1, 3)])
def test_from_the_fused_projection(groups, sharing, turned, recomputes):
    options = make_options(FEATURES[-1], 2, groups * sharing, 70, "cpu")
    check_self_attention(randn(2, 70, groups, sharing + 2, 8), options, "auto", turned, recomputes)


@pytest.mark.parametrize("turned", [0, 4])
@pytest.mark.parametrize(("recomputes", "floats_a_token"), [(False, 4 * 4 + 1), (True, 3 * 4)])
def test_it_is_one_node_that_keeps_no_scores(recomputes, floats_a_token, turned):
    fused = randn(1, 200, 1, 3, 4)
    qkv, options = fused.flatten(2).requires_grad_(), make_options(FEATURES[-1], 1, 1, 200, "cpu")
    node = self_attention(qkv, heads_of(fused, turned), options, "auto", recomputes).grad_fn
    assert node.next_functions[0][0].variable is qkv
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in node.saved_tensors}
    assert sum(map(len, storages.values())) == 4 * 200 * floats_a_token


def test_no_queries_give_keys_no_gradient():
    out, _, *grads = results(make_inputs(1, 0, 9, 2, 2, 4), AttentionOptions(1), randn(1, 0, 2, 4))
    assert out.shape == (1, 0, 2, 4)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize(("mode", "device"), [(FakeTensorMode, "cpu"), (nullcontext, "meta")])
def test_traced_tensors_get_their_outputs_without_a_launch(mode, device):
    with mode():
        inputs = [x.to(device) for x in make_inputs(2, 9, 9, 4, 2, 8)]
        options = make_options(FEATURES[-1], 2, 4, 9, device)
        assert kernel_for(inputs, options, "auto").name == "C++"
        _, *grads = results(inputs, options, inputs[0])
    assert [grad.shape for grad in grads] == [x.shape for x in inputs]


@pytest.mark.parametrize(
    ("key_shape", "options", "message"),
    [
        ((1, 5, 4, 8), AttentionOptions(1), "6 queries cannot be the last of 5"),
        ((1, 6, 3, 8), AttentionOptions(1), "4 query heads cannot share 3"),
        ((1, 6, 4, 7), AttentionOptions(1), r"shape \(1, 6, 4, 8\)"),
        ((1, 6, 4, 8), AttentionOptions(1, alibi_slopes=torch.ones(2)), r"shape \(4,\)"),
        (
            (1, 6, 4, 8),
            AttentionOptions(1, document_start=torch.zeros(1, 5).int()),
            r"shape \(1, 6\)",
        ),
        (
            (1, 6, 4, 8),
            AttentionOptions(1, document_start=torch.zeros(1, 6).long()),
            "got torch.int64",
        ),
    ],
)
def test_what_the_kernel_would_misread_is_refused(key_shape, options, message):
    key = torch.ones(key_shape)
    with pytest.raises(ValueError, match=message):
        attention(torch.ones(1, 6, 4, 8), key, key, options, "auto")
