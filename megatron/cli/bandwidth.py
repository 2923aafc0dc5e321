"""`megatron bandwidth`"""

import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial

from megatron.config.commands import BandwidthConfig
from megatron.config.errors import UserError
from megatron.config.flags.parser import parse_flags
from megatron.config.launch import Launch
from megatron.config.parallel import ComputeConfig
from megatron.config.topology import Topology
from megatron.launch.failures import reported_by_first, reported_once, reported_once_a_machine
from megatron.launch.local_ranks import start_ranks

_TIMEOUT = timedelta(minutes=3)
_ROW = "{:<7}{:>5}  {:<16}{:>11}{:>14}  {}"
_HEADINGS = "group", "ranks", "collective", "median GB/s", "slowest GB/s", "slowest rank"


def run(argv: Sequence[str]) -> None:
    with reported_once_a_machine(os.environ):
        config = parse_flags("bandwidth", BandwidthConfig, argv)
        place = config.launch.launch(os.environ)
        if place.world_size == 1:
            raise UserError("one rank has no links. Start several, with --nproc, srun or torchrun.")
        topology = config.parallel.topology(place.world_size)
    start_ranks(config.launch, place, partial(_report, config, topology))


def _report(config: BandwidthConfig, topology: Topology, place: Launch) -> None:
    for line in _table(config, place, topology):
        if place.rank == 0:
            print(line, flush=True)


def _table(config: BandwidthConfig, place: Launch, topology: Topology) -> Iterator[str]:
    import torch.distributed as dist

    from megatron.launch.open_files import allow_open_files
    from megatron.launch.rendezvous import Rendezvous
    from megatron.parallel.bandwidth import measure
    from megatron.parallel.device import activate, choose_hardware
    from megatron.parallel.world import World

    with reported_by_first(place.local_rank):
        allow_open_files(place)
        device, backend, shares_memory, notices = choose_hardware(config.launch, place)
    yield from notices
    activate(device, ComputeConfig(), place)
    rendezvous = Rendezvous(place, timedelta(minutes=30))
    rendezvous.await_arrivals()
    rendezvous.join()
    with reported_once(place.rank, rendezvous.is_first_to_fail):
        world = World(topology, device, backend, _TIMEOUT, shares_memory)
        yield f"Bus bandwidth of {topology} on {device.type}, at {config.megabytes} MB:"
        yield _ROW.format(*_HEADINGS)
        for row in measure(world, config.megabytes * 10**6):
            rates = (f"{rate / 1e9:.2f}" for rate in (row.median, row.slowest))
            yield _ROW.format(row.group, row.ranks, row.collective, *rates, row.slowest_rank)
    dist.destroy_process_group()
