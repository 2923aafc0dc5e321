import multiprocessing
import os
import signal

import pytest

from megatron.config.errors import UserError
from megatron.data.workers import ordered_map


def make_worker():
    return obey


def obey(task):
    if task == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if task == "refuse":
        raise UserError("refused")
    return -task


@pytest.mark.parametrize("workers", [1, 2])
def test_results_keep_their_order_and_the_reader_stays_close(workers):
    """Pitfall: unbounded memory."""
    tasks = iter(range(200))
    results = []
    for result in ordered_map(make_worker, tasks, workers):
        results.append(result)
        assert 200 - tasks.__length_hint__() - len(results) < 3 * workers
    assert results == [-task for task in range(200)]


@pytest.mark.parametrize(
    ("task", "message"), [("refuse", "refused"), ("die", r"worker process died \(exit code -9\)")]
)
def test_failure_reaches_the_caller_and_ends_every_worker(task, message):
    others = set(multiprocessing.active_children())
    with pytest.raises(UserError, match=message):
        list(ordered_map(make_worker, [1, 2, task, *range(20)], 2))
    assert set(multiprocessing.active_children()) <= others
