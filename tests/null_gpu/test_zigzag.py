"""What zig-zag attention launches, sends and holds on a card."""

from itertools import groupby

import pytest
import torch

from megatron.kernels import AttentionOptions, Heads, Rotary, documents_of
from megatron.kernels.attention import choice
from megatron.kernels.attention.problem import Problem
from megatron.kernels.attention.trial import choose_attention
from megatron.kernels.function import run_backward
from megatron.parallel.zigzag import zigzag_attention
from megatron.parallel.zigzag_costs import ZigzagCosts
from tests.harness import layout
from tests.null_gpu.checks import deadlock, races
from tests.null_gpu.harness import forked, on_ranks, recording

HEADS, LENGTH = Heads(2, 4, 128, Rotary(128, 1e4)), 8192
MASKS = {"causal": {}, "documents": {"has_documents": True}, "window": {"window": 1000}}


def passes(job, world):
    """For each mask: the log of a forward and a backward pass, and their peaks of memory."""
    group, device, results = world.dp_group, world.device, {}
    plain = Problem(device, torch.bfloat16, HEADS, 1, LENGTH, is_fixed=True)
    plain = plain._replace(zigzag_rank=group.rank, zigzag_ranks=group.size)
    problems = [plain._replace(**mask) for mask in MASKS.values()]
    assert choose_attention(problems, world.control.all_reduce) == []
    for name, problem in zip(MASKS, problems, strict=True):
        options = AttentionOptions(0.1, window=problem.window)
        if problem.has_documents:
            starts = torch.zeros(1, LENGTH, dtype=torch.int32, device=device)
            documents = documents_of(torch.arange(LENGTH)[None] % 3000 == 0, device)
            options = options._replace(document_start=starts, documents=documents)
        logs = []
        for _ in range(2):  # The first pass builds tables and communicators.
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            with recording() as log:
                leaf = torch.empty(
                    1, LENGTH // group.size, 12 * 128, dtype=plain.dtype, device=device
                )
                out = zigzag_attention(leaf.requires_grad_(), HEADS, options, "auto", group)
                forward = torch.cuda.max_memory_allocated() - before
                run_backward(out, torch.empty_like(out), builds_graphs=False)
            # The leaf outlives forward, which a block's projection does not.
            backward = torch.cuda.max_memory_allocated() - before - leaf.nbytes
            logs.append(log)
            del leaf, out
        assert "cuDNN plan" not in {call.name for call in logs[0]}, "the trial makes the plans"
        declared = ZigzagCosts(HEADS, group, 1, LENGTH, 2).footprint(
            options, "library", False, False
        )
        results[name] = log, (forward, backward), declared[1:]
    return results


@pytest.fixture(scope="module")
def ranks():
    return on_ranks(passes, "--bf16", layout(dp=2))


@pytest.mark.parametrize("mask", MASKS)
def test_a_library_computes_and_the_host_never_waits(ranks, mask):
    logs = [each[mask][0] for each in ranks]
    library = "cudnn" if mask == "causal" else "flash"
    for log in logs:
        assert {call.name for call in log.of("triton")} == {"_move_heads"}
        assert any(library in call.operator for call in log.launches)
        assert not (log.syncs or races(log))
    assert not deadlock(logs)


@pytest.mark.parametrize(
    ("mask", "rank", "lengths"),
    [
        ("window", 0, [(2048, 2048), (2048, 4096)]),
        ("documents", 1, [(2048, 3000), (2048, 3000)]),
    ],
)
def test_flash_attention_gets_only_the_keys_in_sight(ranks, mask, rank, lengths):
    calls = [each for each in ranks[rank][mask][0].launches if "flash_fwd" in each.name]
    calls = [each for each in calls if "combine" not in each.name]
    assert [(each.arguments["max_q"], each.arguments["max_k"]) for each in calls] == lengths


@pytest.mark.parametrize("mask", MASKS)
def test_the_declared_peaks_are_the_allocators(ranks, mask):
    for _, measured, declared in (each[mask] for each in ranks):
        assert declared[0] == pytest.approx(measured[0], rel=0.1)
        # FlashAttention's backward takes more than cuDNN's, and the trial may choose either.
        assert 0.95 < declared[1] / measured[1] < (1.5 if mask == "causal" else 1.1)


def test_the_early_chunk_is_computed_while_the_late_half_travels(ranks):
    log = ranks[1]["window"][0]
    stream = log.of("triton")[0].stream
    steps = [
        "compute" if "flash_" in call.name else call.kind
        for call in log
        if call.kind == "nccl"
        or (call.stream == stream and (call.kind == "wait" or "flash_" in call.name))
    ]
    forward = "nccl wait compute wait compute"
    backward = "nccl wait compute nccl compute nccl wait"
    assert " ".join(step for step, _ in groupby(steps)) == f"{forward} {backward}"


def rankings(dtype):
    """The trial launches each kernel on a first chunk, and on chunks with a past."""
    plain = Problem(torch.device("cuda", 0), dtype, HEADS, 2, 2048, True, zigzag_ranks=2)
    masked = plain._replace(dropout=0.1, has_documents=True, has_alibi=True, window=600, soft_cap=9)
    assert choose_attention([plain, masked], lambda counts: counts) == []
    return [[each.name for each in choice.rankings[x.variant]] for x in (plain, masked)]


@pytest.mark.parametrize("sm", [75, 80, 86, 89, 90, 100])
def test_every_kernel_compiles_and_launches(sm):
    plain, masked = forked(rankings, torch.float16 if sm == 75 else torch.bfloat16, sm=sm)
    assert "Triton" in plain and masked[0] == "Triton"
    assert ("FlashAttention" in plain) == (sm >= 80)
    assert "cuDNN" in plain or sm != 90
