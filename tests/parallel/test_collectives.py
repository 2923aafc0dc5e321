import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch

from megatron.config.topology import Topology
from megatron.parallel import shared_memory
from megatron.parallel.group import Group
from megatron.parallel.shared_memory import SharedMemory
from megatron.parallel.world import World
from megatron.training.loop import Trainer
from tests.harness import layout, on_ranks

THREE = f"--train-iters 1 --global-batch-size 6 {layout(dp=3)}"


def several_at_once(job, world):
    """Messages of many rounds and of one, all started before any is waited for, in reverse."""
    group, checks = world.dp_group, []
    for length, dtype in (3 * 700_001, torch.float32), (3, torch.float64), (33, torch.bfloat16):
        torch.manual_seed(length)
        terms = torch.randint(-9, 9, (3, length)).to(dtype)
        own = slice(group.share(length).start, group.share(length).stop)
        gathered = terms.view(3, 3, -1).diagonal().T.flatten()
        for start, place, expected in (
            (group.start_all_reduce, slice(None), terms.sum(0)),
            (group.start_reduce_scatter, own, terms.sum(0)),
            (group.start_all_gather, slice(None), gathered),
        ):
            tensor = terms[group.rank].clone()
            checks.append((start(tensor), tensor[place], expected[place]))
        mine, whole = terms[group.rank], torch.empty(3, 1, length // 3, dtype=dtype)
        share = torch.empty(1, length // 3, dtype=dtype)
        checks += [
            (group.start_reduce_scatter(mine.clone(), share), share[0], terms.sum(0)[own]),
            (group.start_all_gather(whole, mine[own].view(-1, 1)), whole.view(-1), gathered),
        ]
    for wait, result, expected in reversed(checks):
        wait()
        assert torch.equal(result, expected)
    return isinstance(group.shortcut, SharedMemory)


@pytest.mark.parametrize(
    ("backend", "shared"), [("gloo", False), ("nccl", sys.platform == "linux")]
)
def test_collectives_give_exact_sums(backend, shared):
    assert on_ranks(several_at_once, THREE, f"--distributed-backend {backend}") == [shared] * 3


def dealt_rows(job, world):
    """Rank r sends rank s (r + s) % 3 rows, so some send none."""
    group = World(Topology(dp=3, ep=3), world.device).layer_groups.ep
    counts = [(group.rank + peer) % 3 for peer in range(3)]
    rows = torch.tensor([[group.rank, to] for to in range(3) for _ in range(counts[to])])
    group.start_all_to_all(out := torch.empty_like(rows), rows, counts, counts)()
    return out.tolist()


def test_an_all_to_all_deals_uneven_rows():
    for rank, rows in enumerate(on_ranks(dealt_rows, THREE)):
        assert rows == [[of, rank] for of in range(3) for _ in range((of + rank) % 3)]


def descriptors_after_each_trainer(job, world):
    counts = []
    for _ in range(2):
        Trainer(job, world)
        counts.append(len(list(Path("/dev/fd").iterdir())))
    return counts


def test_a_second_model_and_saver_open_no_more_connections(tmp_path):
    flags = f"--train-iters 1 --save {tmp_path} {layout(pp=2)}"
    for first, second in on_ranks(descriptors_after_each_trainer, flags):
        assert second <= first


def test_a_group_of_one_copies_between_a_share_and_the_whole():
    share, whole, back = torch.arange(6.0).view(2, 3), torch.empty(6), torch.empty(3, 2)
    Group().start_all_gather(whole, share)()
    Group().start_reduce_scatter(whole, back)()
    assert back.flatten().tolist() == list(range(6))


def connect_with_rank_2_on_another_host(job, world, home):
    def exchange(value):
        values = world.dp_group.exchange(value)
        is_folder = not isinstance(values[0], bool)
        return [home / "elsewhere"] if is_folder and world.rank == 2 else values

    shared_memory._HOME = home
    return (
        SharedMemory.connect(world.rank, 3, exchange, timedelta(seconds=1), world.heartbeat) is None
    )


def test_a_group_over_several_hosts_stays_on_gloo_and_leaves_no_files(tmp_path):
    assert (
        on_ranks(partial(connect_with_rank_2_on_another_host, home=tmp_path), THREE) == [True] * 3
    )
    assert not list(tmp_path.iterdir())


def with_rank_0_gone_or_silent(job, world, home, fate):
    shared_memory._HOME = home
    patience = timedelta(seconds=0.2 if fate == "not answered" else 600)
    memory = SharedMemory.connect(world.rank, 3, world.dp_group.exchange, patience, world.heartbeat)
    if world.rank:
        with pytest.raises(RuntimeError, match=fate):
            memory.start_all_reduce(torch.ones(4))()
    elif fate == "ended":
        del memory
    return world.dp_group.exchange(world.rank)


@pytest.mark.parametrize("fate", ["ended", "not answered"])
def test_nobody_waits_for_ever_for_a_lost_rank(fate, tmp_path):
    work = partial(with_rank_0_gone_or_silent, home=tmp_path, fate=fate)
    assert on_ranks(work, THREE) == [[0, 1, 2]] * 3
