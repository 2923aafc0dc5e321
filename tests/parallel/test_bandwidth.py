import itertools
import subprocess
import sys
from unittest import mock

import pytest

from megatron.cli import main
from megatron.parallel import bandwidth
from tests.harness import layout, on_ranks


def measure_by_a_rigged_clock(job, world):
    """A collective takes a second on every rank but rank 2, where it takes four."""
    clock = itertools.count(step=bandwidth._REPEATS * (4 if world.rank == 2 else 1))
    with mock.patch.object(bandwidth, "time", mock.Mock(perf_counter=clock.__next__)):
        return list(bandwidth.measure(world, 1600))


def test_bus_bandwidth_follows_the_ring_formula_and_names_the_slowest_rank():
    rows, *others = on_ranks(measure_by_a_rigged_clock, "--train-iters 1", layout(tp=2, dp=2))
    assert others == [rows] * 3
    assert [(row.group, row.ranks, row.median) for row in rows] == [
        *(("TP", 2, sent) for sent in (1600, 800, 800)),
        *(("DP", 2, sent) for sent in (1600, 800, 800)),
        *(("all", 4, sent) for sent in (2400, 1200, 1200)),
    ]
    assert all(row.slowest == row.median / 4 and row.slowest_rank[:5] == "2 on " for row in rows)


def test_context_ranks_also_time_their_all_to_all_and_the_group_of_their_gradients():
    rows, _ = on_ranks(measure_by_a_rigged_clock, "--train-iters 1", layout(cp=2))
    assert [(row.group, row.median) for row in rows] == [
        *(("CP", sent) for sent in (1600, 800, 800, 800)),
        *(("DPxCP", sent) for sent in (1600, 800, 800)),
    ]
    assert rows[3].collective == "all-to-all"


def test_one_rank_is_told_to_start_more():
    with pytest.raises(SystemExit, match="Start several, with --nproc, srun or torchrun"):
        main(["bandwidth"])


def test_it_starts_its_own_ranks():
    command = "-m megatron bandwidth --nproc 2 --megabytes 1 --device cpu"
    table = subprocess.check_output([sys.executable, *command.split()], text=True)
    assert "all-reduce" in table
