"""The plan and the search for mixtures of experts and for long samples."""

import time

import pytest

from megatron.config.topology import Topology
from megatron.model.module import Collective
from megatron.planner import search
from megatron.planner.advice import check_fits
from megatron.planner.cards import GIB
from megatron.planner.memory import eager_memory
from megatron.planner.rates import collective_seconds
from megatron.planner.speed import step_seconds
from tests.planner.census import workload

LLAMA = """
    --swiglu --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights
    --position-embedding-type rope --bf16 --lr 1e-4 --train-iters 1000 --seq-length 4096
"""
DEEPSEEK_V3 = f"""
    {LLAMA} --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128
    --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --qk-layernorm --num-experts 256
    --moe-router-topk 8 --moe-ffn-hidden-size 2048 --moe-layer-freq [0]*3+[1]*58
    --moe-shared-expert-intermediate-size 2048 --vocab-size 129280 --global-batch-size 16384
"""
DENSE = f"""
    {LLAMA} --num-layers 2 --hidden-size 2048 --num-attention-heads 16 --ffn-hidden-size 1024
    --vocab-size 32768 --global-batch-size 16
"""
MIXTURE = f"{DENSE} --num-experts 16 --moe-router-topk 4 --moe-aux-loss-coeff 0.01"
EP = "--micro-batch-size 1 --world-size 16 --expert-model-parallel-size"


@pytest.mark.parametrize("tensor", ["1", "2", "4 --expert-tensor-parallel-size 1"])
def test_deepseek_has_its_published_sizes_under_any_layout(tensor):
    ranks = f"--expert-model-parallel-size 64 --tensor-model-parallel-size {tensor}"
    work = workload(DEEPSEEK_V3, "--micro-batch-size 1", ranks)
    assert (work.parameters // 10**9, work.active_parameters // 10**9) == (671, 37)


def test_the_plan_tells_active_parameters_and_logs_their_flops(plan):
    facts, text = plan(MIXTURE, EP, "4", "--json"), plan(MIXTURE, EP, "4")
    expert, router, attention, table = 3 * 2048 * 1024, 16 * 2048, 4 * 2048**2, 32768 * 2048
    assert facts["parameters"] - facts["active_parameters"] == 2 * 12 * expert
    assert f"{facts['active_parameters']:,} active" in text and "1.25 times its share" in text
    a_token = 2 * (4 * expert + router + attention + 2048 * 4096) + table
    assert facts["flops_per_iteration"] == pytest.approx(6 * a_token * 16 * 4096, rel=1e-4)


def test_zero_shards_experts_over_edp_and_the_rest_over_dp_and_cp():
    work = workload(MIXTURE, EP, "4 --context-parallel-size 2")
    of_experts = 2 * 16 * 3 * 2048 * 1024
    (memory,) = eager_memory(work)
    assert memory.weights == 2 * (work.parameters - of_experts + of_experts // 4)
    assert memory.optimizer == pytest.approx(12 * work.parameters / 16)


def test_uneven_routing_costs_time_and_memory_but_refuses_no_job():
    def costs(ranks, load):
        work = workload(MIXTURE, EP, ranks, f"--busiest-rank-load {load}" * bool(load))
        return step_seconds(work), eager_memory(work)[0].certain

    even, assumed, skewed = (costs("4", load) for load in (1, None, 3))
    assert all(a < b < c for a, b, c in zip(even, assumed, skewed, strict=True))
    assert costs("4", 100) == costs("4", 4) and costs("1", 3) == costs("1", 1)
    check_fits(
        workload(MIXTURE, EP, f"4 --busiest-rank-load 3 --gpu-memory {1.01 * even[1] / GIB}")
    )


def test_an_all_to_all_that_leaves_the_node_goes_at_one_ranks_network_rate():
    def seconds(ranks):
        work = workload(MIXTURE, EP, ranks, "--link-bandwidth 400 --network-bandwidth 50")
        return collective_seconds(Collective("F", "all-to-all", "ep", 10**9), work)

    assert seconds("16") / seconds("8") == pytest.approx((8 / 16 / 50) / (7 / 8 / 400))


def test_the_same_flops_take_longer_in_narrower_experts():
    narrow = "--num-experts 128 --moe-router-topk 32 --moe-ffn-hidden-size 128"
    wide, many = (workload(MIXTURE, "--micro-batch-size 1", more) for more in ("", narrow))
    assert wide.layers[1].expert_flops == many.layers[1].expert_flops
    assert step_seconds(many) > 1.5 * step_seconds(wide)


@pytest.mark.parametrize(
    ("flags", "axis"),
    [
        (f"{MIXTURE} --moe-aux-loss-samples 2 --gpu-memory 3", "expert_parallel_size"),
        (f"{DENSE} --seq-length 32768 --global-batch-size 1", "context_parallel_size"),
    ],
    ids=["experts", "long"],
)
def test_a_search_finds_the_new_axes_and_its_flags_give_its_plans(flags, axis, plan):
    layouts = plan(flags, "--search --world-size 8", "--json")["layouts"]
    assert any(found[axis] > 1 for found in layouts)
    for found in layouts:
        assert found["fits"] and plan(flags, found["flags"], "--world-size 8", "--json") == found


def test_the_meshes_are_those_that_divide_the_experts_the_length_and_the_ranks():
    def meshes(*flags, fixed=()):
        run = workload(MIXTURE, "--micro-batch-size 1 --num-experts 6", *flags)
        kept = frozenset(["pipeline_model_parallel_size", *fixed])
        return {(t.tp, t.cp, t.ep, t.etp) for t in search.topologies(run, 2, kept)}

    short = {(1, 1, 1, 1), (1, 1, 2, 1), (2, 1, 1, 2), (2, 1, 1, 1), (2, 1, 2, 1)}
    assert meshes() == short
    assert meshes("--seq-length 8192") == short | {(1, 2, 1, 1), (1, 2, 2, 1)}
    fixed = meshes("--expert-model-parallel-size 2", fixed=["expert_model_parallel_size"])
    assert fixed == {(1, 1, 2, 1), (2, 1, 2, 1)}


def test_the_bounds_of_a_search_hide_no_faster_layout(monkeypatch):
    run = workload(MIXTURE, "--micro-batch-size 1 --seq-length 8192 --global-batch-size 4")
    meshes = [Topology(dp=4, ep=4), Topology(cp=2, pp=2, ep=2), Topology(tp=2, dp=2, expert_tp=1)]

    def fastest():
        return [each.seconds for each in search.search_among(run, meshes, 9 * GIB, 5, frozenset())]

    bounded = fastest()
    monkeypatch.setattr(search, "least_step_seconds", lambda work: 0)
    assert len(bounded) == 5 and bounded == fastest()


@pytest.mark.slow
def test_deepseek_on_4096_gpus_takes_seconds(plan):
    start = time.process_time()
    best = plan(DEEPSEEK_V3, "--search --world-size 4096", "--json")
    assert time.process_time() - start < 15
    assert best["fits"] and best["expert_parallel_size"] > 1
