"""`megatron schedule`"""

from collections.abc import Sequence

from rich.console import Console

from megatron.config.commands import ScheduleConfig
from megatron.config.flags.parser import parse_flags
from megatron.data.outputs import publish_file
from megatron.pipeline.drawing import as_text, caption, save_image
from megatron.pipeline.lowering import lower
from megatron.pipeline.proof import prove
from megatron.pipeline.schedules import Schedule
from megatron.pipeline.timeline import Timeline


def run(argv: Sequence[str]) -> None:
    config = parse_flags("schedule", ScheduleConfig, argv)
    ranks, count = config.pipeline_model_parallel_size, config.micro_batches
    schedule = Schedule(config.pipeline_schedule, ranks, config.stages_a_rank)
    prove(schedule, lower(schedule, count), count)
    timeline, console = Timeline.of(schedule, count), Console(soft_wrap=True)
    if config.output:
        with publish_file(config.output, overwrite=config.overwrite) as draft:
            save_image(timeline, draft)
    console.print(as_text(timeline, console.width), end="")
    passes = "B input gradient, W weight gradient" if schedule.splits_backward else "B backward"
    chunks = "; lower case for every second chunk" if schedule.chunks > 1 else ""
    print(f"F forward, {passes}{chunks}.\n{caption(timeline)}.")
