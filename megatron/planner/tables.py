"""A plan or a search's result, as JSON for scripts and as tables for people."""

from collections.abc import Sequence
from typing import Any

from megatron.config.plural import counted
from megatron.planner.cluster import USABLE_SHARE, Cluster
from megatron.planner.memory import estimate_memory, graph_obstacle, peak_on_device
from megatron.planner.speed import model_flops_utilization, step_seconds
from megatron.planner.steady_state import bubble
from megatron.planner.wording import (
    batch_summary,
    context_forms,
    expert_summary,
    graph_status,
    layout_flags,
    recomputation,
    size,
)
from megatron.planner.workload import Workload

Facts = dict[str, Any]

KINDS = "weights", "gradients", "optimizer", "activations", "workspace", "peak"
_SECONDS_A_DAY = 24 * 60 * 60


def layout_facts(work: Workload, run_samples: int) -> Facts:
    config, topology, schedule = work.config, work.topology, work.layout.schedule
    seconds, peak = step_seconds(work), peak_on_device(work)
    return {
        "tensor_parallel_size": topology.tp,
        "context_parallel_size": topology.cp,
        "context_form": " and ".join(context_forms(config)) or None,
        "expert_parallel_size": topology.ep,
        "expert_tensor_parallel_size": topology.etp,
        "busiest_rank_load": work.load.expert_load,
        "pipeline_parallel_size": topology.pp,
        "data_parallel_size": topology.dp,
        "zero_stage": work.zero_stage,
        "schedule": schedule.name,
        "chunks": schedule.chunks,
        "micro_batch_size": config.batch.micro_batch_size,
        "micro_batches": work.micro_batches,
        "recomputation": recomputation(config),
        "cuda_graphs": graph_obstacle(work) is None,
        "parameters": work.parameters,
        "parameters_without_padding": work.layout.parameters,
        "active_parameters": work.active_parameters,
        "flags": layout_flags(work),
        "stages": _stage_facts(work),
        "device_peak_bytes": peak,
        "fits": peak <= work.cluster.usable,
        "bubble": bubble(schedule, work.micro_batches, work.config.trains),
        "estimated_step_seconds": seconds,
        "estimated_mfu": model_flops_utilization(work, seconds),
        "estimated_days": run_samples / config.batch.full_size * seconds / _SECONDS_A_DAY,
    }


def plan_text(work: Workload, facts: Facts, paragraphs: Sequence[str] = ()) -> str:
    """The `paragraphs` stand before the table of the stages."""
    padding = facts["parameters"] - facts["parameters_without_padding"]
    iterations = facts["train_iters"]
    layout = [
        str(work.topology),
        work.config.precision.name + " with FP8" * bool(work.config.fp8.fp8_format),
        f"ZeRO-{work.zero_stage}",
        *[f"{facts['schedule']} schedule"] * (work.topology.pp > 1),
        *["sequence parallel"] * work.config.parallel.splits_sequence,
        *[f"{facts['context_form']} attention"] * (work.topology.cp > 1),
        f"recomputation: {facts['recomputation']}",
    ]
    rows = {
        "model": f"{facts['parameters']:,} parameters"
        + f", of which {padding:,} pad the vocabulary to {facts['padded_vocab_size']:,}"
        * (padding > 0),
        **({"experts": _experts(work, facts)} if work.config.model.experts else {}),
        "layout": ", ".join(layout),
        **({} if work.cluster.is_cpu else {"graphs": graph_status(graph_obstacle(work))}),
        "batch": batch_summary(work.config.batch, work.topology.dp)
        + ("" if iterations is None else f"; {counted(iterations, 'iteration')}"),
        "device": _device(work),
        "memory": _verdict(work.cluster, facts),
        "bubble": f"{facts['bubble']:.1%} idle over useful time",
        "time": _time(facts),
    }
    stages = [
        [str(rank), _abridged(stage["layers"]), *(size(stage[f"{kind}_bytes"]) for kind in KINDS)]
        for rank, stage in enumerate(facts["stages"])
    ]
    parts = [
        "\n".join(f"{label:<8}{text}" for label, text in rows.items()),
        *paragraphs,
        table(["stage", "layers", *KINDS], stages, left=2),
    ]
    if offloaded := max(stage["offloaded_bytes"] for stage in facts["stages"]):
        parts.append(f"A rank also keeps up to {size(offloaded)} in host memory.")
    return "\n\n".join([*parts, _caveat(work.cluster)])


def search_text(work: Workload, ranked: Sequence[Facts], notes: Sequence[str]) -> str:
    header = "ZeRO", "schedule", "micro-batch", "recompute", "peak", "bubble"
    meshes = [_mesh(facts) for facts in ranked]
    has_experts = bool(work.config.model.experts)
    has_context = any(facts["context_form"] for facts in ranked)
    axes = ["TP", *["CP"] * has_context, "PP", "DP", *["EP", "ETP"] * has_experts]
    rows = [
        [
            *(mesh[axis] for axis in axes),
            str(facts["zero_stage"]),
            facts["schedule"] + f" x{facts['chunks']}" * (facts["schedule"] == "interleaved")
            if facts["pipeline_parallel_size"] > 1
            else "-",
            str(facts["micro_batch_size"]),
            facts["recomputation"],
            size(facts["device_peak_bytes"]),
            f"{facts['bubble']:.1%}",
            rounded(facts["estimated_step_seconds"]),
            _duration(facts["estimated_days"]),
        ]
        for facts, mesh in zip(ranked, meshes, strict=True)
    ]
    return "\n\n".join(
        [
            f"The fastest layouts that fit {_device(work)}:",
            table([*axes, *header, "s a step", "to train"], rows),
            *([f"Experts: {_experts(work, ranked[0])}."] if has_experts else []),
            _caveat(work.cluster),
            "\n".join(["The flags of the first:", f"  {ranked[0]['flags']}", *notes]),
        ]
    )


def _mesh(facts: Facts) -> dict[str, str]:
    names = {"TP": "tensor", "PP": "pipeline", "DP": "data", "EP": "expert", "ETP": "expert_tensor"}
    context = f"{facts['context_form'] or ''} {facts['context_parallel_size']}"
    return {"CP": context} | {axis: str(facts[f"{n}_parallel_size"]) for axis, n in names.items()}


def _stage_facts(work: Workload) -> list[Facts]:
    """The memory of each stage, which here is a rank of the pipeline with all its chunks."""
    layout, stages = work.layout, []
    for rank, memory in enumerate(estimate_memory(work)):
        chunks = (layout.stages[stage] for stage in layout.schedule.stages_of(rank))
        stages.append(
            {
                "layers": [[layout.model.layers[n].name for n in chunk] for chunk in chunks],
                "blocks": sum(bool(layer.spec.layer_number) for layer in work.ranks[rank]),
                **{f"{kind}_bytes": getattr(memory, kind) for kind in (*KINDS, "offloaded")},
            }
        )
    return stages


def _experts(work: Workload, facts: Facts) -> str:
    load = f"; the busiest rank is assumed to get {facts['busiest_rank_load']:.3g} times its share"
    return expert_summary(work) + load * (work.topology.ep > 1)


def _device(work: Workload) -> str:
    cluster, card = work.cluster, work.cluster.card
    if cluster.is_cpu:
        return f"this machine's {size(cluster.capacity)}, shared by all ranks"
    in_fp8 = f", {card.fp8_tflops:,.0f} in FP8" if work.config.fp8.fp8_format else ""
    return (
        f"{card.name} ({size(cluster.capacity)}, {card.tflops:,g} TFLOP/s{in_fp8}), "
        f"{cluster.devices_per_node} a node"
    )


def _caveat(cluster: Cluster) -> str:
    if cluster.is_cpu:
        return "Times on a CPU come from nominal rates, and only serve to compare layouts."
    if cluster.card.measured_block_seconds:
        return "Times are estimates from one card's measurements. Its links were not measured."
    return "Times are estimates from data sheets, and have not been calibrated on GPUs."


def _verdict(cluster: Cluster, facts: Facts) -> str:
    peak = facts["device_peak_bytes"]
    estimate = f"estimated {size(peak)} of tensors at the peak"
    if facts["fits"]:
        return f"{estimate}: fits"
    hint = ". Try --search" * ("remedies" not in facts)
    if peak <= cluster.capacity:
        return f"{estimate}: tight, over {USABLE_SHARE:.0%} of the device{hint}"
    return f"{estimate}: does not fit{hint}"


def _time(facts: Facts) -> str:
    mfu, days = facts["estimated_mfu"], facts["estimated_days"]
    return (
        f"estimated {rounded(facts['estimated_step_seconds'])} s a step"
        + ("" if mfu is None else f" ({mfu:.0%} MFU)")
        + ("" if days is None else f", {_duration(days)} to train")
    )


def rounded(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def _duration(days: float | None) -> str:
    if days is None:
        return "-"
    in_units = {"days": days, "hours": days * 24, "minutes": days * 24 * 60}
    unit = next((unit for unit, count in in_units.items() if count >= 2), "minutes")
    return f"{in_units[unit]:,.1f} {unit}"


def _abridged(chunks: list[list[str]]) -> str:
    return ", ".join(" to ".join(dict.fromkeys([names[0], names[-1]])) for names in chunks)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 0) -> str:
    """All but the first `left` columns are set flush right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(f"{cell:{'<' if n < left else '>'}{widths[n]}}" for n, cell in enumerate(row))
        for row in (header, *rows)
    )
