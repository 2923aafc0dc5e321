"""The few lines that a run starts with."""

import torch

from megatron.config.plural import counted
from megatron.optim.rules import param_groups
from megatron.planner.wording import batch_summary, context_forms, expert_summary, graph_status
from megatron.pretrained.hf.export import obstacles
from megatron.pretrained.hf.families import FAMILIES
from megatron.pretrained.reader import is_adapter
from megatron.training.job import TrainingJob

_LISTED_STAGES = 8


def describe(job: TrainingJob) -> str:
    rows = {
        "model": [_model(job)],
        "experts": [expert_summary(job.workload())] if job.config.model.experts else [],
        "export": [_export(job)],
        "layout": [_layout(job)],
        "graphs": [graph_status(job.graph_obstacle)] * (job.hardware.device.type == "cuda"),
        "stages": _stages(job),
        "batch": [_batch(job)],
        "update": [] if job.config.run.eval_only else [_update(job)],
        "data": job.corpus.describe(),
    }
    return "\n".join(
        f"{'' if number else label:<8}{line}"
        for label, lines in rows.items()
        for number, line in enumerate(lines)
    )


def _model(job: TrainingJob) -> str:
    model, vocab_size = job.config.model, job.config.model.vocab_rows(job.tokenizer.vocab_size)
    padded = model.padded_vocab_size(vocab_size, job.topology.tp)
    return (
        f"{job.layout.parameters:,} parameters: {counted(model.num_layers, 'layer')}, hidden "
        f"{model.hidden_size}, {counted(model.num_attention_heads, 'head')}, "
        f"vocabulary {vocab_size:,}" + (f" (padded to {padded:,})" if padded > vocab_size else "")
    )


def _export(job: TrainingJob) -> str:
    weights = [name for name in job.layout.shapes if not is_adapter(name)]
    found = obstacles(job.config.model, weights, job.resume.model_type)
    names = [FAMILIES[kind].name for kind, obstacle in found.items() if obstacle is None]
    names = [] if job.own_layers else names
    return f"as {names[0]}" if names else "to no Hugging Face family: none can express this model"


def _layout(job: TrainingJob) -> str:
    config, (device, backend, *_), topology = job.config, job.hardware, job.topology
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    details = {
        f"{topology} on {where}": True,
        backend: topology.size > 1,
        config.precision.name: True,
        f"FP8 {config.fp8.fp8_format}": bool(config.fp8.fp8_format),
        f"ZeRO-{config.parallel.zero_stage}": job.workload().has_replicas,
        f"{job.layout.schedule.name} schedule": topology.pp > 1,
        "sequence parallel": config.parallel.splits_sequence,
        f"{' and '.join(context_forms(config.engine))} attention": topology.cp > 1,
        "recomputing blocks": config.compute.recompute_blocks,
        "recomputing attention": config.compute.recompute_attention,
    }
    return ", ".join(text for text, applies in details.items() if applies)


def _stages(job: TrainingJob) -> list[str]:
    layout = job.layout
    if len(layout.stages) == 1:
        return []
    lines = []
    for stage, numbers in enumerate(layout.stages):
        first, last = (layout.model.layers[number].name for number in (numbers[0], numbers[-1]))
        rank = f" (pipeline rank {layout.schedule.rank_of(stage)})" * (layout.schedule.chunks > 1)
        lines.append(f"{stage}{rank}: {first if first == last else f'{first} to {last}'}")
    if len(lines) > _LISTED_STAGES:
        lines[_LISTED_STAGES // 2 : -_LISTED_STAGES // 2] = ["..."]
    return lines


def _batch(job: TrainingJob) -> str:
    text = batch_summary(job.config.batch, job.topology.dp)
    length = counted(job.batch_schedule.last_iteration, "iteration")
    return text if job.config.run.eval_only else f"{text}; {length}"


def _update(job: TrainingJob) -> str:
    config = job.config.optimizer
    rules = {role: type(group.rule).__name__ for role, group in param_groups(config).items()}
    usual = rules["vector"]
    special = [f"{rule} for {role} weights" for role, rule in rules.items() if rule != usual]
    text = ", ".join([*special, f"{usual} for the rest" if special else usual])
    return text + ", offloaded to the host" * config.optimizer_cpu_offload
