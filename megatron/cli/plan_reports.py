"""What `megatron plan` prints: the planner's estimates, and the run's length and learning rates."""

import contextlib
import json

from megatron.config.errors import UserError
from megatron.config.job import Request
from megatron.config.notices import to_stderr
from megatron.config.plan import PlanConfig
from megatron.config.plural import counted
from megatron.config.training import TrainConfig
from megatron.engine.spec import chosen_customize, customized_gpt
from megatron.optim.learning_rate import LearningRateSchedule, unit_of
from megatron.pipeline.layout import PipelineLayout
from megatron.planner.advice import more_ranks
from megatron.planner.choice import choice_notices, choose_layouts
from megatron.planner.cluster import Cluster
from megatron.planner.search import search
from megatron.planner.tables import Facts, layout_facts, plan_text, search_text
from megatron.planner.wording import leftovers, size, untraced
from megatron.planner.workload import Workload
from megatron.pretrained.inheritance import choose_tokenizer
from megatron.training.auto_layout import with_kept_batch
from megatron.training.batch_schedule import BatchSchedule
from megatron.training.reports.throughput import logged_flops_per_sample
from megatron.training.schedule_choice import RunRuler
from megatron.training.start import past_batches

LISTED = 10


def report(request: Request[TrainConfig], plan: PlanConfig) -> str:
    config, world_size = request.config, plan.world_size or request.topology.size
    if is_auto := config.parallel.layout == "auto":
        config = with_kept_batch(request)
    vocab_size = _vocab_size(request)
    config.model.padded_vocab_size(vocab_size, request.topology.tp)
    model, _ = customized_gpt(config.model, vocab_size, chosen_customize(config.own_code))
    layout = PipelineLayout.of(model, config.engine)
    cluster = Cluster.planned(config, plan, world_size)
    work = Workload(config.engine, request.topology, layout, cluster)
    to_stderr(*untraced(work))
    if (past := _past_of_another_length(config)).spans:
        to_stderr(
            f"--seq-length has changed, so times are from iteration {past.last_iteration} on."
        )
    if is_auto:
        found = choose_layouts(work, world_size, request.fixed, LISTED if plan.search else 1)
        work = found[0].work
        to_stderr(*choice_notices(work, world_size, request.fixed))
    if not plan.search:
        facts = run_facts(config, work, vocab_size, past)
        return json.dumps(facts) if plan.json else plan_text(work, facts)

    if not is_auto and not (found := search(work, world_size, cluster.usable, LISTED)):
        advice = more_ranks(work, world_size, cluster.usable)
        raise UserError(f"{no_layout(world_size, cluster)} {advice}")
    ranked = [run_facts(config, candidate.work, vocab_size, past) for candidate in found]
    if plan.json:
        return json.dumps({**ranked[0], "layouts": ranked})
    return search_text(found[0].work, ranked, leftovers(work.config, found[0].work))


def no_layout(world_size: int, cluster: Cluster) -> str:
    return (
        f"no layout of {counted(world_size, 'rank')} both divides the model and the batch, and "
        f"fits in {size(cluster.capacity)}."
    )


def _vocab_size(request: Request[TrainConfig]) -> int:
    try:
        return choose_tokenizer(request.config).vocab_size
    except UserError as error:
        raise UserError(f"{error} For a plan, --vocab-size can stand for it.") from None


def _past_of_another_length(config: TrainConfig) -> BatchSchedule:
    """The batches before --load's checkpoint, if they were not of the flags' length."""
    with contextlib.suppress(UserError):  # A plan may be made where the checkpoint is not.
        past = past_batches(config, choose_tokenizer(config)) if config.checkpoint.load else None
        if past and any(span.seq_length != config.batch.seq_length for span in past.spans):
            return past
    return BatchSchedule()


def run_facts(config: TrainConfig, work: Workload, vocab_size: int, past: BatchSchedule) -> Facts:
    batch = work.config.batch
    batch_schedule, rates = past, []
    if work.config.trains:
        unit = unit_of(config.learning_rate, batch)
        batch_schedule = past.continued(batch, work.topology.dp, unit)
        ruler = RunRuler(batch, batch_schedule, start=0)
        schedule = LearningRateSchedule.of(config.learning_rate, batch, ruler)
        first = range(1, min(LISTED, batch_schedule.last_iteration) + 1)
        rates = [schedule(batch_schedule.paced(n)) for n in first if batch_schedule.knows(n)]
    left = batch_schedule.trained(batch_schedule.last_iteration) - past.trained(past.last_iteration)
    return {
        "train_iters": batch_schedule.last_iteration,
        "padded_vocab_size": config.model.padded_vocab_size(vocab_size, work.topology.tp),
        "first_learning_rates": rates,
        "flops_per_iteration": logged_flops_per_sample(work.config, work.layout, vocab_size)
        * batch.full_size,
        **layout_facts(work, left),
    }
