"""Sizes, layouts and flags, in the words that the plan and the advice share."""

from megatron.config.batch import BatchConfig
from megatron.config.context_parallel import form_of
from megatron.config.engine import EngineConfig
from megatron.config.fields import flag_name
from megatron.config.parallel import INTERLEAVING, UNEVEN
from megatron.config.plan import SEARCHED
from megatron.config.plural import counted
from megatron.planner.workload import Workload


def size(count: float) -> str:
    power, unit = next(
        (power, unit)
        for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB"))
        if count >= 1 << power or unit == "KiB"
    )
    return f"{count / (1 << power):,.1f} {unit}"


def recomputation(config: EngineConfig) -> str:
    compute = config.compute
    return (
        "full"
        if compute.recompute_blocks
        else "selective"
        if compute.recompute_attention
        else "none"
    )


def batch_summary(batch: BatchConfig, data_size: int) -> str:
    return (
        f"{counted(batch.full_size, 'sample')} of {batch.seq_length:,} tokens, as "
        f"{batch.micro_batches(data_size):,} x {batch.micro_batch_size} on each DP rank"
    )


def expert_summary(work: Workload) -> str:
    model, active = work.config.model, work.active_parameters
    return (
        f"{model.moe_router_topk} of {model.experts:,} a token, in "
        f"{counted(sum(model.expert_layers), 'layer')}: {active:,} active parameters"
    )


def context_forms(config: EngineConfig) -> list[str]:
    """The forms of context parallelism that the blocks have."""
    model, parallel = config.model, config.parallel
    if (ranks := parallel.context_parallel_size) == 1:
        return []
    key_heads, layers = model.query_groups // parallel.tensor_model_parallel_size, model.num_layers
    return sorted({form_of(parallel.cp_comm_type, n, key_heads, ranks) for n in range(layers)})


def layout_flags(work: Workload) -> str:
    """The flags of a layout. The global batch is among them, since its default depends on it."""
    parallel, batch, topology = work.config.parallel, work.config.batch, work.topology
    cuts = {name: getattr(parallel, name) for name in (*INTERLEAVING, *UNEVEN)}
    flags = {
        f"--tensor-model-parallel-size {topology.tp}": True,
        "--sequence-parallel": parallel.splits_sequence,
        f"--context-parallel-size {topology.cp}": topology.cp > 1,
        f"--cp-comm-type {' '.join(parallel.cp_comm_type)}": bool(parallel.cp_comm_type),
        f"--expert-model-parallel-size {topology.ep}": topology.ep > 1,
        f"--expert-tensor-parallel-size {topology.etp}": topology.etp != topology.tp,
        f"--pipeline-model-parallel-size {topology.pp}": True,
        f"--pipeline-schedule {parallel.schedule}": topology.pp > 1,
        **{flag_name(name) + f" {n}" * (n is not True): n for name, n in cuts.items()},
        f"--zero-stage {parallel.zero_stage}": work.has_replicas,
        f"--micro-batch-size {batch.micro_batch_size}": True,
        f"--global-batch-size {batch.full_size}": True,
        "--checkpoint-activations": work.config.compute.recompute_blocks,
        "--recompute-activations": work.config.compute.recompute_attention,
    }
    return " ".join(text for text, applies in flags.items() if applies)


def leftovers(old: EngineConfig, new: Workload) -> list[str]:
    """What else has to change, since flags at the end of a command cannot undo it."""
    pasted = layout_flags(new).split()
    sections = old.parallel, old.compute
    were_set = [n for each in sections for n, _ in each.flags() if n in SEARCHED and each.is_set(n)]
    notes = []
    if stale := [name for name in map(flag_name, were_set) if name not in pasted]:
        notes.append(f"Drop {' '.join(stale)}.")
    if old.deepspeed_config:
        notes.append(
            f'In {old.deepspeed_config}, write "auto" for zero_optimization.stage, '
            "train_micro_batch_size_per_gpu and gradient_accumulation_steps."
        )
    return notes


def untraced(work: Workload) -> list[str]:
    """A notice of each of the user's layers whose activations the estimate lacks."""
    return [
        f"The estimate leaves out your own code in {layer.spec.name}, which cannot run on the meta "
        f"device: {layer.trace_failure}."
        for layer in dict.fromkeys(work.layers)
        if work.footprint(layer) and layer.trace_failure
    ]


def graph_status(obstacle: str | None) -> str:
    return f"off: {obstacle}" if obstacle else "on"
