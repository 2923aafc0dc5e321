"""What can be checked of the GPU path without one."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

from megatron import UserError
from megatron.config.command_line import read_request
from megatron.config.launch import Launch, LaunchConfig
from megatron.kernels import rotary
from megatron.parallel.device import choose_hardware, idle_flags
from megatron.parallel.world import World
from megatron.training.batches import BatchReader
from megatron.training.engine import Engine
from megatron.training.job import prepare
from tests.harness import LLAMA, command, on_ranks


@pytest.mark.parametrize(
    "flags",
    [
        "--bf16 --checkpoint-activations --log-num-zeros-in-grad",
        f"--fp16 {LLAMA} --fp32-residual-connection --optimizer sgd",
        "--position-embedding-type alibi --reset-attention-mask --eod-mask-loss",
        "--reset-position-ids --embed-layernorm",
    ],
    ids=range(4),
)
def test_a_whole_step_on_fake_tensors_mixes_no_devices(flags, monkeypatch):
    job = prepare(read_request(command("--train-iters 1", flags), {}))
    world = World(job.topology, torch.device("meta"))
    (batches,) = BatchReader(job.config, job.tokenizer.eod, world).read(
        job.corpus.train, [range(8)]
    )
    totals = []
    monkeypatch.setattr(FakeTensor, "tolist", lambda sums: totals.append(sums) or [1.0, 1.0])
    monkeypatch.setattr(rotary, "_tables", rotary._tables.__wrapped__)
    engine = Engine(job, world)
    with FakeTensorMode(allow_non_fake_inputs=True):
        engine.optimizer.step(engine.compute_gradients(batches), lr=1e-3)
        with pytest.raises(RuntimeError, match="device"):
            totals[0] + torch.zeros(len(totals[0]))
    assert engine.optimizer.updates == 1 and totals[0].is_meta


def test_running_out_of_memory_ends_in_advice():
    with pytest.raises(UserError, match=r"out of memory.*are estimated at"):
        on_ranks(lambda job, world: torch.empty(2**58), "--train-iters 1")


@pytest.mark.parametrize(
    ("gpus", "flags", "local", "expected"),
    [
        (0, {"distributed_backend": "nccl"}, 4, ("cpu", "gloo")),
        (8, {}, 4, ("cuda:3", "nccl")),
        (8, {"device": "cpu"}, 4, ("cpu", "gloo")),
        (1, {"distributed_backend": "gloo"}, 4, ("cuda:0", "gloo")),
        (2, {}, 4, "4 ranks on this machine need a GPU each under NCCL, but it has 2"),
        (0, {"device": "cuda"}, 1, "sees no GPU"),
    ],
)
def test_choice_of_device_and_backend(gpus, flags, local, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    place = dataclasses.replace(Launch(), local_rank=local - 1, local_size=local)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            choose_hardware(LaunchConfig(**flags), place)
    else:
        device, backend, *_ = choose_hardware(LaunchConfig(**flags), place)
        assert (str(device), backend) == expected


@pytest.mark.parametrize(
    ("device", "major", "flags", "expected"),
    [
        ("cpu", None, "", []),
        ("cpu", None, "--tf32", ["A CPU gains nothing from --tf32"]),
        ("cuda", 7, "--tf32", ["--tf32 has no effect on the V100, which is older than Ampere."]),
        ("cuda", 7, "--deterministic-mode", []),
        ("cuda", 8, "--tf32", []),
    ],
)
def test_flags_that_a_device_makes_nothing_of(device, major, flags, expected, monkeypatch):
    card = SimpleNamespace(name="V100", major=major)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    config = read_request(command("--train-iters 1", flags), {}).config
    assert idle_flags(config, torch.device(device)) == expected
