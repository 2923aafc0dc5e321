"""What can be checked of the GPU path without one."""

import ctypes
import dataclasses
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

from megatron import UserError
from megatron.config.flags.command_line import read_request
from megatron.config.launch import Launch, LaunchConfig
from megatron.config.parallel import ComputeConfig
from megatron.engine.engine import Engine
from megatron.kernels import rotary
from megatron.parallel.device import activate, check_card, choose_hardware, idle_flags
from megatron.parallel.nccl import launch_in_order
from megatron.parallel.world import World
from megatron.training.batches import BatchReader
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
    small = "--train-iters 1 --num-layers 1 --micro-batch-size 4"
    job = prepare(read_request(command(small, flags), {}))
    world = World(job.topology, torch.device("meta"))
    (batches,) = BatchReader(job.config, job.tokenizer.eod, world).read(
        job.corpus.train, [range(8)]
    )
    totals = []
    monkeypatch.setattr(FakeTensor, "tolist", lambda sums: totals.append(sums) or [1.0, 1.0])
    monkeypatch.setattr(rotary, "_tables", rotary._tables.__wrapped__)
    engine = Engine(job.engines[0], world)
    with FakeTensorMode(allow_non_fake_inputs=True):
        engine.update(engine.compute_gradients(batches), lr=1e-3)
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


@pytest.mark.parametrize(
    ("sm", "flags", "expected"),
    [
        (90, "", "On the card, --bf16 is much faster"),
        (75, "", "On the card, --fp16 is much faster"),
        (80, "--tf32", None),
        (80, "--bf16", None),
        (75, "--fp16", None),
        (75, "--bf16", UserError("--bf16 needs Ampere or later.*Use --fp16")),
        (70, "--fp16", UserError("needs sm_75 or later, but the card is sm_70")),
    ],
)
def test_what_a_card_says_to_a_precision(sm, flags, expected, monkeypatch):
    card = SimpleNamespace(name="card", major=sm // 10, minor=sm % 10)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    config = read_request(command("--train-iters 1", flags), {}).config
    if isinstance(expected, UserError):
        with pytest.raises(UserError, match=str(expected)):
            check_card(config, torch.device("cuda"))
    else:
        notices = check_card(config, torch.device("cuda"))
        assert [expected in each for each in notices] == [True] * bool(expected)


@pytest.mark.parametrize(
    ("major", "flags", "before", "after"),
    [
        (9, "--tensor-model-parallel-size 2", None, "1"),
        (9, "--tensor-model-parallel-size 2", "32", "32"),
        (10, "--tensor-model-parallel-size 2", None, None),
        (9, "--tensor-model-parallel-size 2 --zero-stage 3", None, None),
        (9, "", None, None),
    ],
)
def test_kernels_launch_in_order_where_megatron_asks_for_it(
    major, flags, before, after, monkeypatch
):
    def capability(card, major_out, minor_out):
        major_out._obj.value = major

    config = read_request(command("--train-iters 1 --nproc 4 --device auto", flags), {}).config
    nvml = mock.Mock(nvmlDeviceGetCudaComputeCapability=capability)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: nvml)
    monkeypatch.setattr(os, "environ", {"CUDA_DEVICE_MAX_CONNECTIONS": before} if before else {})
    launch_in_order(config)
    assert os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == after


@pytest.mark.parametrize(
    ("threads", "offloads", "chosen"), [("1", True, [16]), ("1", False, []), ("4", True, [])]
)
def test_offload_under_torchrun_gets_the_ranks_share_of_the_cores(
    threads, offloads, chosen, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch, "set_num_threads", (counts := []).append)
    activate(torch.device("cuda"), ComputeConfig(), Launch(local_size=4), offloads)
    assert counts == chosen
