"""What `megatron plan` prints for the steps of post-training."""

import json
from collections.abc import Mapping

from megatron.cli.plan_reports import LISTED, no_layout, run_facts
from megatron.config.errors import UserError
from megatron.config.flags.posttrain_commands import Given
from megatron.config.notices import to_stderr
from megatron.config.plural import counted
from megatron.config.posttrain import PostTrainConfig
from megatron.planner.model_tables import model_facts, model_paragraphs
from megatron.planner.search import search
from megatron.planner.tables import Facts, plan_text, rounded, search_text
from megatron.planner.wording import layout_flags, leftovers, size, untraced
from megatron.planner.workload import Workload
from megatron.posttrain.planning import PlannedStep, plan_step, remedies
from megatron.posttrain.rlhf import in_step
from megatron.training.batch_schedule import BatchSchedule


def report_steps(steps: Mapping[type[PostTrainConfig], Given]) -> str:
    """One step's plan or, for `rlhf`, each step's under its name."""
    is_json = any(given.get("json") for given in steps.values())
    if len(steps) == 1:
        facts, text = _report(*next(iter(steps.items())))
        return json.dumps(facts) if is_json else text
    reports = {}
    for kind, given in steps.items():
        with in_step(kind):
            reports[kind.command] = _report(kind, given)
    if is_json:
        return json.dumps({name: facts for name, (facts, _) in reports.items()})
    return "\n\n".join(f"===== {name} =====\n{text}" for name, (_, text) in reports.items())


def _report(kind: type[PostTrainConfig], given: Given) -> tuple[Facts, str]:
    step = plan_step(kind, given)
    work = step.work
    to_stderr(*step.request.notices, *untraced(work))
    if not step.plan.search:
        facts = _facts(step, work)
        facts["remedies"] = [] if facts["fits"] else _remedy_facts(step, given)
        text = plan_text(work, facts, model_paragraphs(facts))
        return facts, text if facts["fits"] else f"{text}\n\n{_remedy_text(facts['remedies'])}"

    if not (found := search(work, step.world_size, work.cluster.usable, LISTED)):
        advice = _remedy_text(_remedy_facts(step, given))
        raise UserError(f"{no_layout(step.world_size, work.cluster)} {advice}")
    ranked = [_facts(step, candidate.work) for candidate in found]
    text = search_text(found[0].work, ranked, leftovers(work.config, found[0].work))
    return {**ranked[0], "layouts": ranked}, text


def _facts(step: PlannedStep, work: Workload) -> Facts:
    """Only the records could tell the FLOPs of a step, and the length of an epoch."""
    config = step.request.config
    unknown = ["estimated_mfu", "flops_per_iteration"]
    unknown += ["train_iters", "estimated_days", "first_learning_rates"] * bool(
        config.records.epochs
    )
    facts = run_facts(config, work, step.vocab_size, BatchSchedule())
    return facts | dict.fromkeys(unknown) | model_facts(work)


def _remedy_facts(step: PlannedStep, given: Given) -> list[Facts]:
    return [
        {
            "title": each.title,
            "world_size": each.found.work.topology.size,
            "ranks_per_node": each.found.work.cluster.ranks_per_node,
            "flags": " ".join([*each.added_flags, layout_flags(each.found.work)]),
            "notes": leftovers(step.work.config, each.found.work),
            "device_peak_bytes": each.found.peak,
            "node_offloaded_bytes": model_facts(each.found.work)["node_offloaded_bytes"],
            "estimated_step_seconds": each.found.seconds,
        }
        for each in remedies(step, given)
    ]


def _remedy_text(found: list[Facts]) -> str:
    if not found:
        return (
            "Neither offload, LoRA nor more ranks make it fit. Use a smaller model or "
            "--seq-length, or a larger --global-batch-size, which more ranks can share."
        )
    paragraphs = ["These flags make it fit:"]
    for each in found:
        ranks, a_node = each["world_size"], each["ranks_per_node"]
        on_host, spread = each["node_offloaded_bytes"], f", {a_node} a node" * (ranks > a_node)
        summary = (
            f"{each['title']}, on {counted(ranks, 'rank')}{spread}: "
            f"{size(each['device_peak_bytes'])} at the peak, "
            + f"{size(on_host)} of a node's host memory, " * bool(on_host)
            + f"{rounded(each['estimated_step_seconds'])} s a step"
        )
        paragraphs.append("\n  ".join([summary, each["flags"], *each["notes"]]))
    return "\n\n".join(paragraphs)
