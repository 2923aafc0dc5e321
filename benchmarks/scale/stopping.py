"""What agreeing to stop costs one rank of a large job in each step.

    python -m benchmarks.scale.stopping

The rank casts and counts its ballots for real. The reduction that carries them is left out.
"""

import time
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from megatron.config.launch import Launch
from megatron.config.run import RunConfig
from megatron.config.topology import Topology
from megatron.parallel.piggyback import Piggyback
from megatron.training.stop_vote import StopVote

_STEPS = 1000


def play(ranks: int) -> None:
    device, control = torch.device("cpu"), mock.Mock()
    config = SimpleNamespace(run=RunConfig(), saves=False)
    job: Any = SimpleNamespace(config=config, launch=Launch(0, ranks), graph_obstacle=None)
    world: Any = SimpleNamespace(
        rank=0, topology=Topology(dp=ranks), device=device, control=control
    )
    world.piggyback = Piggyback(device)
    vote, loss_and_norm = StopVote(job, world), torch.zeros(2, dtype=torch.float64)
    start = time.process_time()
    for _ in range(_STEPS):
        with vote.during_step(None):
            world.piggyback.reduce(torch.Tensor.tolist, loss_and_norm)
        vote(1.0, None)
    milliseconds = 1000 * (time.process_time() - start) / _STEPS
    added = 8 * len(world.piggyback.sums)
    print(f"{ranks:>6}{len(control.mock_calls):>14}{added:>13,}{milliseconds:>15.3f}")


def main() -> None:
    torch.set_num_threads(1)
    print(" ranks  own messages  bytes added  CPU ms a step")
    for ranks in 32, 320, 4096:
        play(ranks)


if __name__ == "__main__":
    main()
