"""Gloo's connections. Left alone, each group would open a socket between every two of its ranks.

A rank notices the death only of one that it is connected to. So each group opens the few
connections that it will use as soon as it is made.
"""

import os
from functools import partial

import torch
import torch.distributed as dist


def connect_on_demand() -> None:
    """Has two ranks connect at their first message. Call it before any group is made."""
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")


def connect_ring(group: dist.ProcessGroup) -> None:
    """Connects each rank to its two neighbours, which is all that tensors need."""
    rank, size, greeting = group.rank(), group.size(), torch.zeros(1, device="cpu")
    send = partial(dist.send, greeting, group=group, group_dst=(rank + 1) % size)
    receive = partial(dist.recv, greeting, group=group, group_src=(rank - 1) % size)
    for step in (receive, send) if rank % 2 else (send, receive):  # A send waits for its receive.
        step()


def connect_all(group: dist.ProcessGroup) -> None:
    """Connects every two ranks, for all-to-alls. All take the pairs in one order, so none hangs."""
    rank, greeting = group.rank(), torch.zeros(1, device="cpu")
    for peer in range(group.size()):
        if peer < rank:
            dist.recv(greeting, group=group, group_src=peer)
        elif peer > rank:
            dist.send(greeting, group=group, group_dst=peer)
