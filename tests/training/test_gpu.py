"""Training on one card. `make test-gpu` runs these; several ranks share the card over Gloo."""

import warnings

import pytest
import torch
import torch.distributed as dist

from megatron import UserError
from megatron.engine import graphs
from megatron.kernels import dispatch
from megatron.kernels.attention import choice
from megatron.kernels.check import KERNELS
from megatron.kernels.triton_loader import TritonBackend
from megatron.parallel.group import Group
from megatron.parallel.transport import Nccl
from megatron.training.loop import Trainer
from tests.harness import (
    LATENT,
    LLAMA,
    assemble,
    assert_same_run,
    assert_same_tensors,
    layout,
    on_ranks,
    record,
    train,
    train_once,
)
from tests.open_models import OPEN_MODELS

pytestmark = pytest.mark.gpu

RUN = "--train-iters 10 --hidden-size 128 --eval-iters 1"
GPU = "--device cuda --distributed-backend gloo"
DOCUMENTS = "--position-embedding-type alibi --reset-attention-mask --eod-mask-loss"


@pytest.fixture(autouse=True)
def default_algorithms():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def faults_of_captures(monkeypatch):
    """A run in this process must not give up a kernel or its graphs, and so prove nothing."""
    faults, capture, card = [], graphs._capture, torch.device("cuda")
    monkeypatch.setattr(graphs, "_capture", lambda *a: faults.append(capture(*a)) or faults[-1])
    monkeypatch.setattr(choice, "dropped", set())
    with dispatch.substituted(card, TritonBackend()):
        yield faults
        assert not [name for name in KERNELS if dispatch.has_fallen_back(card, name)]
    assert not choice.dropped and not any(faults)


@pytest.mark.parametrize(
    "flags",
    ["", LLAMA, LATENT, DOCUMENTS, "--attention-backend softmax", *OPEN_MODELS.values()],
    ids=[*range(5), *OPEN_MODELS],
)
def test_a_gpu_follows_a_cpu_with_dropout_on(flags):
    run = f"{RUN} {flags} --attention-dropout 0.1 --hidden-dropout 0.1"
    on_gpu, on_cpu = train(run, GPU), train(run)
    assert_same_tensors(on_gpu.initial, on_cpu.initial, atol=1e-7)
    assert_same_tensors(on_gpu.first_gradients, on_cpu.first_gradients, rtol=1e-4)
    assert on_gpu.losses == pytest.approx(on_cpu.losses, rel=1e-5)
    assert on_gpu.norms == pytest.approx(on_cpu.norms, rel=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        "--bf16",
        "--bf16 --fp32-residual-connection",
        "--bf16 --optimizer-cpu-offload",
        "--fp16 --initial-loss-scale 1024",
        "--fp16 --loss-scale 1024 --accumulate-allreduce-grads-in-fp32",
        "--tf32",
    ],
)
def test_lower_precisions_follow_float32(flags):
    run = f"{RUN} {GPU} --attention-dropout 0"  # so that the libraries' attention runs
    low, exact = train(run, flags), train_once(run)
    assert low.losses == pytest.approx(exact.losses, abs=1e-2) and low.losses != exact.losses
    for name, gradient in low.first_gradients.items():
        scale = 1024 if "--fp16" in flags else 1
        expected = exact.first_gradients[name]
        assert torch.dist(gradient / scale, expected) < 0.05 * expected.norm(), name


@pytest.mark.parametrize("model", OPEN_MODELS.values(), ids=OPEN_MODELS)
def test_an_open_model_is_the_same_in_bf16_and_on_two_ranks(model):
    run = f"{RUN} {GPU} {model}"
    exact = train(run)
    assert train(run, "--bf16").losses == pytest.approx(exact.losses, abs=2e-2)
    assert_same_run(train(run, layout(tp=2), "--sequence-parallel"), exact)


@pytest.mark.parametrize("model", ["", LLAMA], ids=["biases", "llama"])
def test_a_mixture_follows_a_cpu_and_is_the_same_in_16_bits_and_under_ep(model):
    run = f"{RUN} {model} --num-experts 8 --moe-ffn-hidden-size 64 --moe-aux-loss-coeff 0.01"
    exact, on_cpu = train(run, GPU), train(run)
    assert_same_tensors(exact.first_gradients, on_cpu.first_gradients, rtol=1e-4)
    assert exact.losses == pytest.approx(on_cpu.losses, rel=1e-4)
    for precision in "--bf16", "--fp16 --initial-loss-scale 1024":
        assert train(run, GPU, precision).losses == pytest.approx(exact.losses, abs=2e-2)
    assert_same_run(train(run, GPU, "--nproc 2 --expert-model-parallel-size 2"), exact)


@pytest.mark.parametrize("model", ["", f"{LLAMA} --num-experts 4"], ids=["gpt", "mixture"])
def test_graphs_change_no_bit_in_deterministic_mode(model, faults_of_captures):
    run = f"{RUN} {GPU} {model} --bf16 --deterministic-mode"
    replayed, eager = train(run), train(run, "--cuda-graph-impl none")
    assert replayed.losses == eager.losses and faults_of_captures == [None]
    assert_same_tensors(replayed.final, eager.final, rtol=0, atol=0)


def test_muon_follows_a_cpu_and_is_the_same_on_four_ranks():
    run = f"{RUN} {LLAMA} --optimizer muon"
    on_gpu = train(run, GPU)
    assert on_gpu.losses == pytest.approx(train(run).losses, rel=1e-4)
    spread = train(run, GPU, layout(tp=2, dp=2), "--zero-stage 1")
    assert spread.losses == pytest.approx(on_gpu.losses, rel=1e-4)


def test_offloaded_state_is_on_the_host_and_gives_the_same_run():
    def homes(job, world):
        masters = Trainer(job, world).engine.optimizer.masters
        return {tensor.device.type for each in masters for tensor in each.tensors().values()}

    assert on_ranks(homes, RUN, GPU, "--optimizer-cpu-offload") == [{"cpu"}]
    assert_same_run(train(RUN, GPU, "--optimizer-cpu-offload"), train_once(f"{RUN} {GPU}"))


def test_recomputation_repeats_the_masks_of_attention():
    run = f"{RUN} {GPU} --bf16 --attention-dropout 0.5 --train-iters 1"
    kept = train(run).first_gradients
    for flag in "--checkpoint-activations", "--recompute-activations":
        for name, gradient in train(run, flag).first_gradients.items():
            assert torch.dist(gradient, kept[name]) < 0.01 * kept[name].norm(), name


@pytest.mark.parametrize("precision", ["--bf16", "--fp16", "--bf16 --optimizer-cpu-offload"])
def test_resuming_is_bit_exact_in_deterministic_mode(precision, tmp_path):
    run = f"{RUN} {GPU} {precision} --deterministic-mode --initial-loss-scale 1e6"
    whole = train(run)
    parts = [train(run, f"--save {tmp_path} --load {tmp_path} --exit-interval 6") for _ in "ab"]
    assert parts[0].losses + parts[1].losses == whole.losses
    assert_same_tensors(parts[1].final, whole.final, rtol=0, atol=0)


@pytest.mark.parametrize(
    "flags",
    [
        f"{layout(2, 2, 2)}",
        f"{layout(2, 2, 2)} --pipeline-schedule zb-v --zero-stage 3 --sequence-parallel",
        f"{layout(1, 2, 2)} --pipeline-schedule interleaved --zero-stage 2 --optimizer-cpu-offload",
        f"{layout(cp=2)} --cp-comm-type a2a",
        f"{layout(cp=2)} --cp-comm-type p2p",
    ],
    ids=["1f1b", "zb-v", "interleaved", "all-to-all", "zig-zag"],
)
def test_ranks_that_share_the_card_match_one_process(flags):
    spread = train(RUN, GPU, flags, "--check-replicas-interval 5")
    assert_same_run(spread, train_once(f"{RUN} {GPU}"))


def test_every_collective_runs_on_nccl_with_one_rank():
    def over_nccl(job, world):
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        try:
            group = Group(0, 1, dist.group.WORLD, Nccl(dist.group.WORLD, world.heartbeat))
            world.everyone = world.dp_group = world.tp_group = group
            flat = torch.arange(8.0, device=world.device)
            for start in group.start_reduce_scatter, group.start_all_gather:
                start(flat)()
            assert flat.tolist() == list(range(8))
            return record(job, world)
        finally:
            dist.destroy_process_group()

    (run,) = on_ranks(over_nccl, RUN, GPU)
    assert_same_tensors(assemble(run.final), train_once(f"{RUN} {GPU}").final)


def test_more_nccl_ranks_than_gpus_are_refused():
    ranks = torch.cuda.device_count() + 1
    with pytest.raises(UserError, match=f"{ranks} ranks on this machine need a GPU each"):
        train(RUN, f"--device cuda --nproc {ranks} --global-batch-size {2 * ranks}")


@pytest.mark.parametrize(
    "flags",
    [f"--fp16 {LLAMA}", *(f"--bf16 {each}" for each in ("", DOCUMENTS, *OPEN_MODELS.values()))],
    ids=[*range(3), *OPEN_MODELS],
)
def test_a_step_waits_for_the_device_once(flags):
    def count_waits(job, world):
        iterations = Trainer(job, world).iterations()
        next(iterations)
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            next(iterations)
            torch.cuda.set_sync_debug_mode("default")
        return [each.filename for each in caught if "synchronizing CUDA" in str(each.message)]

    (waits,) = on_ranks(count_waits, RUN, GPU, flags, "--loss-scale 8")
    assert len(waits) == 1, waits


@pytest.mark.parametrize("flags", ["hybrid", f"e4m3 {LLAMA}"], ids=["gpt", "llama"])
def test_fp8_follows_its_emulation_on_a_cpu(flags):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs sm_89")
    run = f"{RUN} --bf16 --fp8-format {flags}"
    on_gpu, on_cpu = train(run, GPU), train(run)
    assert on_gpu.losses == pytest.approx(on_cpu.losses, rel=1e-2)
    assert on_gpu.norms == pytest.approx(on_cpu.norms, rel=0.1)
