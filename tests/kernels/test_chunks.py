"""Every attention kernel on a chunk of a sequence's queries, against the whole sequence's rows."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron.kernels import AttentionOptions, Documents
from megatron.kernels.attention import library
from megatron.kernels.attention.banded import BandedAttention
from megatron.kernels.attention.cases import case_of
from megatron.kernels.attention.choice import SOFTMAX, candidates
from megatron.kernels.attention.chunks import Chunk
from megatron.kernels.attention.problem import Problem
from megatron.kernels.attention.tiled import TiledAttention
from megatron.kernels.specs import Heads
from tests.kernels.compare import assert_rounded, exact, randn
from tests.kernels.test_attention import exact_attention, make_options
from tests.kernels.test_flash_attention import in_triton

EVERYTHING, WITHOUT_DROPOUT = "dropout documents alibi window cap", "documents alibi window"


def check_chunk(kernel, features, number, size, heads=(2, 1, 2), dtype=torch.float32, device="cpu"):
    samples, groups, sharing = heads
    length = (number + 1) * size
    options = make_options(features, samples, groups * sharing, length + size, device)
    shapes = (size, groups * sharing), (length, groups), (length, groups), (size, groups * sharing)
    *inputs, grad = (randn(samples, *each, 8, dtype=dtype, device=device) for each in shapes)
    leaves = [exact(x).requires_grad_() for x in inputs]
    expected = exact_attention(*leaves, options)
    expected.backward(exact(grad))

    chunk = Chunk.of(number, size, options)
    first, narrowed = chunk.keys.start, chunk.narrow(options)
    inputs = inputs[0], *(x[:, first:].contiguous() for x in inputs[1:])
    kept = kernel.forward(inputs, narrowed)
    assert_rounded(kept[0], expected, 5)
    grads = kernel.backward(grad, inputs, kept, narrowed, None)
    for actual, leaf, start in zip(grads, leaves, (0, first, first), strict=True):
        assert_rounded(actual, leaf.grad[:, start:], 5)


@pytest.mark.parametrize("features", ["", WITHOUT_DROPOUT, EVERYTHING])
@pytest.mark.parametrize(("number", "size"), [(2, 1), (3, 37), (1, 128)])
def test_the_cpp_kernel(features, number, size):
    torch.set_num_threads(3)
    check_chunk(TiledAttention(), features, number, size, heads=(1, 1, 2))


@pytest.mark.parametrize("features", [WITHOUT_DROPOUT, EVERYTHING])
@pytest.mark.parametrize("kernel", [SOFTMAX, BandedAttention(4)], ids=["softmax", "bands"])
def test_the_softmax(kernel, features):
    check_chunk(kernel, features, 3, 9)


@in_triton
@pytest.mark.parametrize(
    ("major", "dtype", "features", "number", "size", "heads"),
    [
        (9, torch.float32, EVERYTHING, 2, 19, (2, 1, 1)),
        (9, torch.float32, WITHOUT_DROPOUT, 3, 1, (2, 1, 1)),
        (9, torch.float16, "documents", 1, 64, (1, 1, 1)),
        *(
            pytest.param(major, dtype, features, 2, 75, (2, 1, 2), marks=pytest.mark.slow)
            for major, dtype in ((7, torch.float32), (8, torch.float16), (9, torch.float16))
            for features in ("", WITHOUT_DROPOUT, EVERYTHING)
        ),
    ],
)
def test_the_triton_kernel(device, major, dtype, features, number, size, heads):
    from megatron.kernels.gpu.attention import triton_kernels

    kernel = triton_kernels(major, dtype, 256 if major == 7 else 8)[-1]
    check_chunk(kernel, features, number, size, heads, dtype, device)


@pytest.mark.parametrize("number", [0, 3])
def test_two_calls_that_align_top_left_make_one_that_aligns_bottom_right(monkeypatch, number):
    """torch's CPU kernel has the mask and the log-sum-exp of cuDNN's, and stands in for it."""
    aten = torch.ops.aten

    def forward(query, key, value, bias, has_lse, dropout, is_causal, scale):
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, dropout, is_causal, scale=scale
        )
        return out, lse.unsqueeze(3), *[None] * 7

    def backward(grad, query, key, value, out, lse, *rest, scale):
        assert rest[-4:-2] == (query.shape[2], key.shape[2])
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, query, key, value, out, lse.squeeze(3), *rest[-2:], scale=scale
        )

    operators = SimpleNamespace(
        _scaled_dot_product_cudnn_attention=SimpleNamespace(default=forward),
        _scaled_dot_product_cudnn_attention_backward=SimpleNamespace(default=backward),
    )
    monkeypatch.setattr(library, "_aten", operators)
    check_chunk(library.CudnnAttention((2, 9)), "", number, 9)


@given(st.data(), st.integers(1, 3), st.integers(1, 4), st.integers(1, 5))
def test_flash_attention_is_told_the_keys_that_each_query_sees(data, samples, size, chunks):
    length, number = size * chunks, data.draw(st.integers(0, chunks - 1))
    is_first = torch.tensor(data.draw(st.tuples(*[st.tuples(*[st.booleans()] * length)] * samples)))
    starts = (torch.arange(length) * is_first).cummax(1).values.int()
    bounds, window = library.cumulative_lengths(is_first), data.draw(st.integers(1, length))
    documents = Documents(bounds, int(bounds.diff().max()))
    options = AttentionOptions(1, document_start=starts, documents=documents, window=window)
    chunk = Chunk.of(number, size, options)
    query, key = (
        torch.tensor([[sample * length + i for i in positions] for sample in range(samples)])
        for positions in (chunk.queries, chunk.keys)
    )
    inputs = query, key, key
    (query, key, _), lengths = library._sequences(inputs, inputs, chunk.narrow(options))

    of_queries, of_keys, most_queries, most_keys = lengths
    seen = {}
    for queries, keys in zip(
        query.split(of_queries.diff().tolist()), key.split(of_keys.diff().tolist()), strict=True
    ):
        assert len(queries) <= most_queries and len(keys) <= most_keys
        for end, each in enumerate(queries.tolist(), len(keys) - len(queries) + 1):
            seen[each] = keys[:end][-window:].tolist()
    firsts = (starts + length * torch.arange(samples)[:, None]).flatten().tolist()
    assert of_queries.dtype == of_keys.dtype == torch.int32
    assert seen == {i: list(range(max(firsts[i], i - window + 1), i + 1)) for i in query.tolist()}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "masks", [{}, {"has_documents": True}, {"window": 300}, {"dropout": 0.1, "has_alibi": True}]
)
def test_every_candidate_on_a_card(dtype, masks):
    problem = Problem(torch.device("cuda", 0), dtype, Heads(2, 2, 128), 2, 2048, is_fixed=True)
    problem = problem._replace(zigzag_rank=1, zigzag_ranks=4, **masks)
    case, kernels = case_of(problem), candidates(problem.variant, problem.fixed_shape)
    assert {kernel.name: case.verdict(kernel).fault for kernel in kernels} == dict.fromkeys(
        kernel.name for kernel in kernels
    )
