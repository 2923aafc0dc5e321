"""--layout auto at the start of a job: rank 0 chooses, and the ranks that are left over wait.

Nodes may differ a little, as in their memory, so ranks that each chose could choose differently.
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TypeVar

from megatron.config.batch import DefaultSize
from megatron.config.errors import UserError
from megatron.config.fields import Config
from megatron.config.flags.command_line import NEEDS_BATCH
from megatron.config.job import Request
from megatron.config.plan import SEARCHED
from megatron.config.training import TrainConfig
from megatron.data.files import JSON
from megatron.engine.spec import chosen_customize, customized_gpt
from megatron.launch.roster import Roster
from megatron.model.spec import Customize
from megatron.parallel.device import checked_hardware
from megatron.pipeline.layout import PipelineLayout
from megatron.planner.choice import choice_notices, choose_layouts
from megatron.planner.cluster import Cluster
from megatron.planner.workload import Workload
from megatron.pretrained.inheritance import choose_tokenizer
from megatron.training.start import with_resumed_defaults

C = TypeVar("C", bound=Config)


def run_laid_out(
    request: Request[TrainConfig],
    main: Callable[[Request[TrainConfig]], None],
    customize: Customize | None = None,
) -> None:
    """Calls `main` with a request whose layout is settled, unless that leaves this rank idle."""
    if request.config.parallel.layout != "auto":
        main(request)
    elif request.launch.world_size == 1:
        main(_under(request, _choose(request, customize)))
    else:
        timeout = timedelta(minutes=request.config.launch.distributed_timeout_minutes)
        roster = Roster(request.launch, timeout)
        laid_out = _under(request, roster.agree(partial(_choose, request, customize)))
        roster.run(laid_out.topology.size, partial(main, laid_out))


def with_kept_batch(request: Request[TrainConfig]) -> TrainConfig:
    """The config with the global batch that every layout must keep: the flags', or the run's."""
    config = request.config
    if isinstance(config.batch.global_batch_size, DefaultSize):
        config = with_resumed_defaults(config, 1, is_restart=request.launch.restarts > 0)
    if isinstance(config.batch.global_batch_size, DefaultSize):
        raise UserError(NEEDS_BATCH)
    return config


def _choose(request: Request[TrainConfig], customize: Customize | None) -> JSON:
    config, place = with_kept_batch(request), request.launch
    cluster = Cluster.here(checked_hardware(config, place).device, place.local_size)
    customize = chosen_customize(config.own_code, customize)
    vocab_size = choose_tokenizer(config, request.opened).vocab_size
    model, _ = customized_gpt(config.model, vocab_size, customize)
    run = Workload(
        config.engine, request.topology, PipelineLayout.of(model, config.engine), cluster
    )
    chosen = choose_layouts(run, place.world_size, request.fixed)[0].work
    sections = chosen.config.parallel, chosen.config.compute, chosen.config.batch
    settled = *SEARCHED, "global_batch_size"
    return {
        "ranks": chosen.topology.size,
        "flags": {k: v for section in sections for k, v in section.flags() if k in settled},
        "notices": choice_notices(chosen, place.world_size, request.fixed),
    }


def _under(request: Request[TrainConfig], choice: JSON) -> Request[TrainConfig]:
    """The request of a job that has only the chosen ranks. Its saved flags stay as typed."""
    flags = {k: tuple(v) if isinstance(v, list) else v for k, v in choice["flags"].items()}

    def settled(section: C) -> C:
        names = section.__dataclass_fields__
        return replace(section, **{k: v for k, v in flags.items() if k in names})

    config = request.config
    parallel, compute = settled(config.parallel), settled(config.compute)
    return replace(
        request,
        config=replace(config, parallel=parallel, compute=compute, batch=settled(config.batch)),
        launch=replace(request.launch, world_size=choice["ranks"]),
        topology=parallel.topology(choice["ranks"]),
        notices=(*request.notices, *choice["notices"]),
    )
