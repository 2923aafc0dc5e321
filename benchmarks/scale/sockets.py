"""One rank of a large job makes its groups: its sockets, its calls and its CPU seconds.

    python -m benchmarks.scale.sockets

The rank is real, and so are its store and its Gloo connections. Another process plays the ranks
that it turns to. Where the groups for tensors would be NCCL's they are left out, and so are the
sockets that NCCL itself opens.
"""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg

from megatron.config.topology import Topology
from megatron.parallel.gloo import connect_on_demand
from megatron.parallel.tree import Tree
from megatron.parallel.world import World

LAYOUTS = (
    Topology(pp=2, dp=2, tp=8),
    Topology(pp=8, dp=5, tp=8),
    Topology(pp=16, dp=32, tp=8),
    Topology(pp=64, dp=8, tp=8),
    Topology(dp=4096),
)
#: It has a parent and all four children in the tree.
RANK = 3
_TIMEOUT = timedelta(seconds=20)


def count_sockets() -> int:
    targets = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(descriptor.readlink().name)
    return sum(target.startswith("socket:") for target in targets)


def _play_peers(requests: Connection) -> None:
    """Holds the store, and answers each send or receive as the rank at its other end."""
    store, peers = dist.TCPStore("127.0.0.1", 0, is_master=True), {}
    requests.send(store.port)
    for name, size, peer, rank, sends in iter(requests.recv, None):
        if (name, peer) not in peers:
            # These are the prefixes of torch, whose default group is named 0.
            own = dist.PrefixStore("0//cpu/" if name == "0" else f"0//{name}//cpu/", store)
            peers[name, peer] = dist.ProcessGroupGloo(own, peer, size, _TIMEOUT)
        group = peers[name, peer]
        (group.recv if sends else group.send)([torch.zeros(1)], rank, 0).wait()
    os._exit(0)


def _play_rank(topology: Topology, backend: str, peers: Connection) -> None:
    def announced(post: Callable[..., object], sends: bool) -> Callable[..., object]:
        def call(tensor: torch.Tensor, group: dist.ProcessGroup, **peer: int) -> object:
            if dist.get_backend(group) == "gloo":
                peers.send((group.group_name, group.size(), *peer.values(), group.rank(), sends))
            return post(tensor, group=group, **peer)

        return call

    port, before, start = peers.recv(), count_sockets(), time.process_time()
    store, _watchdogs = (dist.TCPStore("127.0.0.1", port) for _ in range(2))
    with (
        mock.patch.object(dist, "send", announced(dist.send, True)),
        mock.patch.object(dist, "recv", announced(dist.recv, False)),
        mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group,
    ):
        dist.init_process_group("gloo", store=store, rank=RANK, world_size=topology.size)
        assert dist.group.WORLD
        Tree(RANK, topology.size, dist.group.WORLD).connect()
        world = World(topology, torch.device("cpu"), backend, _TIMEOUT)
        world.background_control()
        if topology.pp > 1:
            world.across_stages([0, topology.pp - 1])
    seconds, kind = time.process_time() - start, "Gloo" if backend == "gloo" else "NCCL"
    print(
        f"{topology.size:>6}  {topology!s:<24}{kind:<9}{count_sockets() - before:>7}"
        f"{new_group.call_count:>11}{seconds:>7.2f}",
        flush=True,
    )
    peers.send(None)
    os._exit(0)


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    connect_on_demand()
    print(f"{'ranks':>6}  {'layout':<24}{'tensors':<9}sockets  new_group  CPU s", flush=True)
    context = multiprocessing.get_context("fork")
    for topology in LAYOUTS:
        for backend in "fake", "gloo":
            ours, theirs = context.Pipe()
            peers = context.Process(target=_play_peers, args=(theirs,), daemon=True)
            rank = context.Process(target=_play_rank, args=(topology, backend, ours))
            peers.start()
            rank.start()
            rank.join()
            assert rank.exitcode == 0


if __name__ == "__main__":
    main()
