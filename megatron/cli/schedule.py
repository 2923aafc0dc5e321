"""`megatron schedule`"""

from collections.abc import Sequence

from rich.console import Console

from megatron.config.commands import ScheduleConfig
from megatron.config.errors import UserError
from megatron.config.flags.parser import parse_flags
from megatron.data.outputs import publish_file
from megatron.pipeline.drawing import as_text, caption, save_image
from megatron.pipeline.lowering import lower
from megatron.pipeline.partition import balance
from megatron.pipeline.proof import prove
from megatron.pipeline.schedules import Schedule
from megatron.pipeline.timeline import Timeline


def run(argv: Sequence[str]) -> None:
    config = parse_flags("schedule", ScheduleConfig, argv)
    ranks, count = config.pipeline_model_parallel_size, config.micro_batches
    schedule = Schedule(config.pipeline_schedule, ranks, config.stages_a_rank)
    holdings = _holdings(config, schedule, config.num_layers) if config.num_layers else []
    prove(schedule, lower(schedule, count), count)
    timeline, console = Timeline.of(schedule, count), Console(soft_wrap=True)
    if config.output:
        with publish_file(config.output, overwrite=config.overwrite) as draft:
            save_image(timeline, draft)
    console.print(as_text(timeline, console.width), end="")
    passes = "B input gradient, W weight gradient" if schedule.splits_backward else "B backward"
    chunks = "; lower case for every second chunk" if schedule.chunks > 1 else ""
    print(f"F forward, {passes}{chunks}.\n{caption(timeline)}.")
    for line in holdings:
        print(line)


def _holdings(config: ScheduleConfig, schedule: Schedule, blocks: int) -> list[str]:
    """A line for each rank, with the blocks of its stages."""
    stages = config.parallel.stage_blocks(blocks) or balance([1] * blocks, schedule.stages)
    if len(stages) < schedule.stages:
        raise UserError(f"--num-layers {blocks} cannot fill {schedule.stages} stages. Raise it.")
    spans = [f"{s[0]} to {s[-1]}" if len(s) > 1 else str(*s) or "none" for s in stages]
    return [
        f"Blocks of rank {rank}: {', '.join(spans[stage] for stage in schedule.stages_of(rank))}"
        for rank in range(schedule.ranks)
    ]
