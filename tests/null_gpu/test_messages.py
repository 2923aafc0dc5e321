"""Messages under NCCL: their streams and communicators, their cost, and a GPU that hangs."""

import os
import pickle
import sys
import threading
from functools import partial

import pytest
import torch

from megatron import UserError
from megatron.training import loop
from tests.null_gpu.harness import deadlock, layout, on_ranks, races, recording, rig, run


def writing_errors_to(path):
    """C++ writes its warnings straight to the descriptor."""
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.stderr = os.fdopen(2, "w", closefd=False)


def trained(job, world, errors):
    writing_errors_to(errors)
    with recording() as log:
        loop.train(job, world)
    return log


def test_each_pair_of_stages_has_its_own_communicator_and_stream_without_a_warning(tmp_path):
    flags = f"--bf16 {layout(pp=3)} --num-layers 6 --pipeline-schedule interleaved --train-iters 1"
    logs = on_ranks(partial(trained, errors=tmp_path / "errors"), flags, "--global-batch-size 6")
    assert not (tmp_path / "errors").read_text() and not deadlock(logs)
    for log in logs:
        transfers = [call for call in log.of("nccl") if call.name in ("send", "recv")]
        assert {call.details["size"] for call in transfers} == {2}
        assert len({call.details["communicator"] for call in transfers}) == 2
        assert len({call.stream for call in transfers}) == 2
        assert not races(log)


def test_tp_messages_have_priority_and_only_one_step_in_twenty_times_them():
    flags = rig("--bf16 --sequence-parallel --num-layers 1 --global-batch-size 2", layout(tp=2))
    log, _ = run("pretrain", *flags, "--mock-data", "--train-iters", 20, "--eval-iters", 0)
    streams = {call.stream: call.details for call in log.of("create") if call.name == "stream"}
    messages = [call for call in log.of("nccl") if call.name != "init"]
    assert messages and all(streams[call.stream]["priority"] < 0 for call in messages)
    timed = [n for n in range(2, 21) if any(c.name == "timing event" for c in log.step(n))]
    assert timed == [19]  # Step 20 carries the times to the other ranks.


def connections(job, world):
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS")


def test_tp_launches_its_kernels_in_order():
    assert on_ranks(connections, "--bf16", layout(tp=2)) == ["1", "1"]


def hanging(job, world, errors):
    """Every host posts three messages, but rank 1's GPU stops after the first."""
    writing_errors_to(errors)
    for _ in range(3):
        world.dp_group.all_reduce(torch.ones(7, device=world.device))
    if world.rank == 1:
        for _, _, event in list(world.heartbeat.ledger._recent)[-2:]:
            event.query = lambda: False
    threading.Event().wait()


def test_a_hung_gpu_is_named_and_every_rank_leaves_a_flight_record(tmp_path):
    flags = f"--bf16 --save {tmp_path}/run --distributed-timeout-minutes 0.15 {layout(dp=2)}"
    with pytest.raises(UserError, match="the watchdog has ended the job"):
        on_ranks(partial(hanging, errors=tmp_path / "errors"), flags)
    report, records = (tmp_path / "errors").read_text(), tmp_path / "run/flight-records"
    assert "Stuck: rank 1 in" in report and f"flight records go to {records}." in report
    assert (
        "GPU never entered the all-reduce that is number 2 in the DP group of ranks 0-1" in report
    )
    for rank in range(2):
        entries = pickle.loads((records / f"rank_{rank}").read_bytes())["entries"]
        assert [entry["input_sizes"] for entry in entries[-3:]] == [[[7]]] * 3
