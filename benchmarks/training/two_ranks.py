"""PyTorch's own data, tensor and pipeline parallelism, on two Gloo ranks."""

import contextlib

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp

from benchmarks.training.one_process import Step
from benchmarks.training.plain_gpt import CLIP, Gpt, adamw, batches, cross_entropy
from benchmarks.training.scenarios import Scenario


def ddp(scenario: Scenario) -> Step:
    dist.init_process_group("gloo")
    model = Gpt(scenario)
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer, data = adamw(model.parameters()), batches(scenario, dist.get_rank(), 2)

    def step() -> float:
        micro_batches = next(data)
        for number, micro_batch in enumerate(micro_batches, 1):
            with wrapped.no_sync() if number < len(micro_batches) else contextlib.nullcontext():
                loss = wrapped(*micro_batch)
                (loss / len(micro_batches)).backward()
        _update(optimizer, _norm(model))
        return loss.item()

    return step


def fsdp2(scenario: Scenario) -> Step:
    dist.init_process_group("gloo")
    model, mesh = Gpt(scenario), init_device_mesh("cpu", (2,))
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    optimizer, data = adamw(model.parameters()), batches(scenario, dist.get_rank(), 2)

    def step() -> float:
        micro_batches = next(data)
        for number, micro_batch in enumerate(micro_batches, 1):
            model.set_requires_gradient_sync(number == len(micro_batches))
            model.set_reshard_after_backward(number == len(micro_batches))
            loss = model(*micro_batch)
            (loss / len(micro_batches)).backward()
        _update(optimizer, _norm(model))
        return loss.item()

    return step


def dtensor(scenario: Scenario) -> Step:
    dist.init_process_group("gloo")
    model, mesh = Gpt(scenario), init_device_mesh("cpu", (2,))
    plan = {
        "embedding.words": tp.RowwiseParallel(input_layouts=Replicate()),
        "head.words": tp.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
        **{f"blocks.*.{name}": tp.ColwiseParallel() for name in ("qkv", "up")},
        **{f"blocks.*.{name}": tp.RowwiseParallel() for name in ("output", "down")},
    }
    tp.parallelize_module(model, mesh, plan)
    model.head.words.weight = model.embedding.words.weight
    # The fused optimizer takes either sharded or plain tensors in one call.
    sharded = [each for each in model.parameters() if isinstance(each, DTensor)]
    plain = [each for each in model.parameters() if not isinstance(each, DTensor)]
    optimizer, data = adamw([{"params": sharded}, {"params": plain}]), batches(scenario)

    def step() -> float:
        micro_batches = next(data)
        with tp.loss_parallel():
            for micro_batch in micro_batches:
                loss = model(*micro_batch)
                (loss / len(micro_batches)).backward()
        norms = (nn.utils.get_total_norm([p.grad for p in each]) for each in (sharded, plain))
        _update(optimizer, next(norms).full_tensor().hypot(next(norms)))
        return loss.to_local().item()

    return step


def pipeline(scenario: Scenario, zero_bubble: bool = False) -> Step:
    """Cut where our `flops` partition cuts: the head costs about two blocks."""
    dist.init_process_group("gloo")
    model, rank = Gpt(scenario), dist.get_rank()
    layers = [model.embedding, *model.blocks, model.head]
    cuts = [0, 3, 5, 7, 8] if zero_bubble else [0, 5, 8]
    own = [rank, 3 - rank] if zero_bubble else [rank]
    modules = nn.ModuleList(nn.Sequential(*layers[cuts[n] : cuts[n + 1]]) for n in own)
    stages = [
        pipelining.PipelineStage(module, number, len(cuts) - 1, torch.device("cpu"))
        for number, module in zip(own, modules, strict=True)
    ]
    count = scenario.batch // scenario.micro_batch
    if zero_bubble:
        schedule = pipelining.ScheduleZBVZeroBubble(stages, count, cross_entropy)
    else:
        schedule = pipelining.Schedule1F1B(stages[0], count, cross_entropy)
    optimizer, data = adamw(modules.parameters()), batches(scenario)

    def step() -> float:
        tokens, labels = map(torch.cat, zip(*next(data), strict=True))
        losses: list[Tensor] = []
        inputs = [tokens] if stages[0].is_first else []
        outputs = {"target": labels, "losses": losses} if stages[-1].is_last else {}
        schedule.step(*inputs, **outputs, return_outputs=False)
        if not zero_bubble:
            dist.all_reduce(model.embedding.words.weight.grad)
        squares = _norm(modules).square()
        dist.all_reduce(squares)
        _update(optimizer, squares.sqrt())
        return losses[-1].item() if losses else 0.0

    return step


def _norm(model: nn.Module) -> Tensor:
    return nn.utils.get_total_norm([each.grad for each in model.parameters()], foreach=True)


def _update(optimizer: torch.optim.Optimizer, norm: Tensor) -> None:
    for group in optimizer.param_groups:
        nn.utils.clip_grads_with_norm_(group["params"], CLIP, norm, foreach=True)
    optimizer.step()
    optimizer.zero_grad()
