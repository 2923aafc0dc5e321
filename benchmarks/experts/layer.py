"""Times one expert layer's forward and backward on a GPU, beside `grouped_mm` under torch.compile.

Both route in float32 and multiply in bf16. Ours adds its weights' gradients to float32 buffers, as
in training. The peer is let off with autograd's, in bf16.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.turns import ratio_with_range
from megatron import kernels
from megatron.parallel.dispatch import Dispatch
from megatron.parallel.group import Group


class Shape(NamedTuple):
    hidden: int
    width: int
    experts: int
    top: int


SHAPES = {"qwen3-30b-a3b": Shape(2048, 768, 128, 8), "mixtral-8x7b": Shape(4096, 14336, 8, 2)}
_CALLS_A_TURN = 10


def ours(x: Tensor, router: Tensor, up: Tensor, down: Tensor, top: int) -> Tensor:
    """The calls of `MixtureOfExperts`. A gate's row of `up` lies beside its partner's."""
    logits = kernels.router_logits(x, router, None)
    choices = kernels.backend(x).top_k(logits.detach(), top)
    dispatch = Dispatch(choices, len(router), Group())
    wide = kernels.grouped_linear(dispatch.start(x)(), up, None, dispatch.ends)
    activated = kernels.bias_activation(wide, None, kernels.Activation("silu", gated=True))
    results = kernels.grouped_linear(activated, down, None, dispatch.ends)
    return dispatch.combine(results, logits.gather(1, choices).softmax(1))


def plain(x: Tensor, router: Tensor, up: Tensor, down: Tensor, top: int) -> Tensor:
    """The gates are the first half of `up`."""
    best, choices = F.linear(x.float(), router.float()).topk(top)
    in_order, order = choices.flatten().sort()
    experts = torch.arange(len(router), device=x.device)
    ends = torch.searchsorted(in_order, experts, right=True, out_int32=True)
    gate, linear = F.grouped_mm(x[order // top], up.mT, offs=ends).chunk(2, 1)
    results = F.grouped_mm(F.silu(gate) * linear, down.mT, offs=ends)
    results = torch.empty_like(results).index_copy(0, order, results).view(len(x), top, -1)
    return (results * best.softmax(1).unsqueeze(2)).sum(1).to(x.dtype)


def contenders(shape: Shape, tokens: int, device: str) -> dict[str, Callable[[], Tensor]]:
    """Each takes one forward and backward pass with the same numbers, and gives the output."""
    hidden, width, experts, top = shape
    sizes = (experts, hidden), (experts, 2 * width, hidden), (experts, hidden, width)
    x, grad = torch.randn(2, tokens, hidden, dtype=torch.bfloat16, device=device)
    router, up, down = (x.new_empty(size).normal_(std=0.02) for size in sizes)
    gates_first = torch.cat([up[:, 0::2], up[:, 1::2]], 1)

    def passes(layer: Callable[..., Tensor], up: Tensor) -> Callable[[], Tensor]:
        weights = [weight.detach().requires_grad_() for weight in (router, up, down)]
        for weight in weights if layer is ours else ():
            weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)

        def both() -> Tensor:
            y = layer(x.detach().requires_grad_(), *weights, top)
            y.backward(grad)
            return y.detach()

        return both

    return {
        "megatron3d": passes(ours, up),
        "grouped_mm": passes(plain, gates_first),
        "grouped_mm, compiled": passes(torch.compile(plain, dynamic=False), gates_first),
    }


def seconds(work: Callable[[], Tensor]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS_A_TURN):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / _CALLS_A_TURN


def report(title: str, shape: Shape, tokens: int, rounds: int) -> None:
    works = contenders(shape, tokens, "cuda")
    outputs = {name: work().float() for name, work in works.items()}
    turns = [[seconds(work) for work in works.values()] for _ in range(rounds)]
    times = dict(zip(works, zip(*turns, strict=True), strict=True))
    flops, expected = 18 * tokens * shape.top * shape.hidden * shape.width, outputs["grouped_mm"]
    print(f"\n{title}, {tokens:,} tokens, on {torch.cuda.get_device_name()}")
    print(f"{'':24}{'ms':>8}{'TFLOP/s':>9}{'error':>9}  ours / this (range)")
    for name, each in times.items():
        error = (outputs[name] - expected).norm() / expected.norm()
        ratio = ratio_with_range(each, times["megatron3d"]) * (name != "megatron3d")
        taken = median(each)
        print(f"{name:24}{taken * 1e3:8.2f}{flops / taken / 1e12:9.0f}{error:9.1e}  {ratio}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.experts.layer", description=__doc__)
    parser.add_argument("--model", choices=SHAPES, help="by default, each")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs a GPU.")
    for name in [options.model] if options.model else SHAPES:
        report(name, SHAPES[name], options.tokens, options.rounds)


if __name__ == "__main__":
    main()
