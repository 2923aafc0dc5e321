import multiprocessing
import os
import signal

import numpy as np
import pytest

from megatron.config.errors import UserError
from megatron.data.workers import ordered_map


def obey(task):
    if str(task) == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if str(task) == "refuse":
        raise UserError("refused")
    return -task


@pytest.mark.parametrize("workers", [1, 2])
def test_results_keep_their_order_and_the_reader_stays_close(workers):
    """Pitfall: unbounded memory."""
    tasks = iter(range(200))
    results = []
    with ordered_map(obey, tasks, workers) as mapped:
        for result in mapped:
            results.append(result)
            assert 200 - tasks.__length_hint__() - len(results) < 3 * workers
    assert results == [-task for task in range(200)]


def test_messages_of_any_size_arrive_and_outlive_the_next(monkeypatch):
    monkeypatch.setattr("megatron.data.workers._SHARED_BYTES", 1 << 17)
    tasks = [np.arange(size) + size for size in (0, 9000, 10**5, 5, 9001, *range(16340, 16390))]
    with ordered_map(obey, tasks, 2) as mapped:
        results = list(mapped)
    assert all(np.array_equal(got, -task) for got, task in zip(results, tasks, strict=True))


@pytest.mark.parametrize(
    ("task", "message"), [("refuse", "refused"), ("die", r"worker process died \(exit code -9\)")]
)
def test_failure_reaches_the_caller_and_ends_every_worker(task, message):
    others = set(multiprocessing.active_children())
    tasks = [1, 2, task, *range(20)]
    with pytest.raises(UserError, match=message), ordered_map(obey, tasks, 2) as results:
        list(results)
    assert set(multiprocessing.active_children()) <= others
