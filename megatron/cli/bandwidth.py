"""`megatron bandwidth`"""

import os
from collections.abc import Sequence
from datetime import timedelta

from megatron.config.commands import BandwidthConfig
from megatron.config.errors import UserError
from megatron.config.launch import Launch
from megatron.config.parallel import ComputeConfig
from megatron.config.parser import parse_flags
from megatron.config.topology import Topology

_TIMEOUT = timedelta(minutes=3)
_ROW = "{:<7}{:>5}  {:<16}{:>11}{:>14}  {}"


def run(argv: Sequence[str]) -> None:
    config = parse_flags("bandwidth", BandwidthConfig, argv)
    place = config.launch.launch(os.environ)
    if place.world_size == 1:
        raise UserError("one rank has no links to measure. Start several, with srun or torchrun.")
    _report(config, place, config.parallel.topology(place.world_size))


def _report(config: BandwidthConfig, place: Launch, topology: Topology) -> None:
    import torch.distributed as dist

    from megatron.parallel.bandwidth import measure
    from megatron.parallel.device import activate, choose_hardware
    from megatron.parallel.world import World, rendezvous

    def say(line: str) -> None:
        if place.rank == 0:
            print(line, flush=True)

    device, backend, shares_memory, notices = choose_hardware(config.launch, place)
    for notice in notices:
        say(notice)
    activate(device, ComputeConfig(), place)
    rendezvous(place)
    world = World(topology, device, backend, _TIMEOUT, shares_memory)
    say(f"Bus bandwidth of {topology}, on {device.type} with {backend}, at {config.megabytes} MB:")
    say(_ROW.format("group", "ranks", "collective", "median GB/s", "slowest GB/s", "slowest rank"))
    for row in measure(world, config.megabytes * 10**6):
        rates = (f"{rate / 1e9:.2f}" for rate in (row.median, row.slowest))
        say(_ROW.format(row.group, row.ranks, row.collective, *rates, row.slowest_rank))
    dist.destroy_process_group()
