"""What a block launches: through which launcher, in which order, and with which attention."""

import itertools
import random
from unittest import mock

import pytest
import torch

from megatron.kernels import Activation
from megatron.kernels.gpu import activation
from megatron.kernels.gpu.launch import launcher
from tests.null_gpu.harness import (
    LLAMA,
    NO_DROPOUT,
    assert_same_work,
    layout,
    recording,
    rig,
    run,
)
from tests.null_gpu.test_library import scale

EAGER = "--bf16 --cuda-graph-impl none --eval-iters 0"


def test_a_cached_launch_takes_the_binary_and_the_arguments_that_triton_would():
    chance, first = random.Random(0), torch.zeros(1, dtype=torch.int64, device="cuda")
    tensors = [torch.empty(256, dtype=dtype, device="cuda") for dtype in (torch.float, torch.half)]
    for _ in range(60):
        x = chance.choice(tensors)[chance.choice([0, 1, 16]) :]
        arguments = x, tensors[0], first, chance.random(), chance.choice([1, 3, 16])
        with recording() as cached:
            launcher(scale, 2, 4)(*arguments)
        with recording() as plain:
            scale[(2,)](*arguments, enable_fp_fusion=True)
        assert_same_work(cached, plain, fixed=tensors)


def test_a_new_number_of_rows_skips_tritons_dispatch():
    x, relu = torch.empty(40, 32, device="cuda"), Activation("relu")
    activation.activation_forward(x[:1], None, relu)
    with mock.patch.object(activation._activation_forward, "run") as run, recording() as log:
        activation.activation_forward(x, None, relu)
    assert not run.called and log.of("triton")[0].arguments["rows"] == 40


def attention_kernels(log):
    operators = " ".join(call.operator or call.name for call in log.launches)
    return {name for name in ("cudnn", "flash", "query_gradient") if name in operators}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (NO_DROPOUT, "cudnn"),
        (f"{NO_DROPOUT} --reset-attention-mask", "flash"),
        (f"{NO_DROPOUT} --deterministic-mode", "query_gradient"),
        ("--attention-dropout 0.1", "query_gradient"),
    ],
    ids=["plain", "documents", "deterministic", "dropout"],
)
def test_where_all_take_equally_long_the_likeliest_attention_wins(flags, expected):
    (log,) = run("pretrain", *rig(EAGER, flags))
    assert attention_kernels(log.step(2)) == {expected}


@pytest.fixture(scope="module")
def tensor_parallel_steps():
    """With two blocks and with three, so that the difference is one block's."""
    flags = f"""
        {EAGER} {LLAMA} {NO_DROPOUT} {layout(tp=2)} --sequence-parallel --mock-data
        --seq-length 1024 --max-position-embeddings 1024 --micro-batch-size 2 --global-batch-size 2
    """
    return [run("pretrain", *rig(flags, f"--num-layers {n}"))[0].step(2) for n in (2, 3)]


def test_sequence_parallelism_copies_nothing_in_a_block(tensor_parallel_steps):
    shallow, deep = (
        [call for call in step.launches if call.kind == "copy" or "copy" in call.operator]
        for step in tensor_parallel_steps
    )
    assert len(shallow) == len(deep)


def test_a_forward_message_travels_beside_the_other_half_of_its_product(tensor_parallel_steps):
    letters = {"all_gather": "G", "reduce_scatter": "S"}
    order = "".join(
        "m" if call.kind == "gemm" else letters.get(call.name, "")
        for call in tensor_parallel_steps[0].launches
    )
    assert "GGmmmSmS" * 4 in order


def test_a_backward_product_follows_one_launch_of_nccl_and_not_two(tensor_parallel_steps):
    """With one queue to the card, a second would keep the product from starting."""
    calls = tensor_parallel_steps[0].of("nccl", "gemm")
    kinds = [(call.name, call.details.get("group")) for call in calls]
    scatters = [
        pair for pair in itertools.pairwise(kinds) if {pair[0][0], pair[1][0]} == {"reduce_scatter"}
    ]
    assert len(scatters) == 2 * 2 and all(first == second for first, second in scatters)


@pytest.mark.parametrize(
    ("flags", "each_pass"),
    [
        ("--qk-layernorm", "N"),
        ("--wide-qk-layernorm", "N"),
        (f"--wide-qk-layernorm {layout(tp=2)}", "NRN"),
    ],
    ids=["heads", "wide", "wide, shared"],
)
def test_qk_norm_is_one_launch_a_pass_or_two_round_an_all_reduce(flags, each_pass):
    one_block = "--num-layers 1 --micro-batch-size 2 --global-batch-size 2 --train-iters 2"
    step = run("pretrain", *rig(EAGER, LLAMA, NO_DROPOUT, one_block, flags))[0].step(2)
    letters = {"_qk_norm_forward": "N", "_qk_norm_backward": "N", "all_reduce": "R"}
    order = "".join(
        "m" if call.kind == "gemm" else letters.get(call.name, ".") for call in step.launches
    )
    assert order.count("N") == 2 * each_pass.count("N")
    assert f"m{each_pass}." in order and f".{each_pass}m" in order
