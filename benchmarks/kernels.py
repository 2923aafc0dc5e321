"""Times each CPU kernel beside plain PyTorch, with the backward pass where there is one."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron import kernels
from megatron.kernels import cpu, matmul, native

HEAD_SIZE = 64
DROPOUT = kernels.Dropout(0.1, key=1, first_sample=0)


class Model(NamedTuple):
    tokens: int
    hidden: int
    vocabulary: int


MODELS = {"small": Model(512, 384, 8192), "gpt2": Model(1024, 768, 50304)}


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    plain: Callable[[], object]


def both_passes(
    name: str, ours: Callable[..., Tensor], plain: Callable[..., Tensor], *inputs: Tensor
) -> Case:
    leaves = [x.detach().requires_grad_() for x in inputs]
    grad = torch.randn_like(ours(*inputs))

    def run(function: Callable[..., Tensor]) -> object:
        return torch.autograd.grad(function(*leaves), leaves, grad)

    return Case(name, partial(run, ours), partial(run, plain))


def row_cases(model: Model) -> Iterator[Case]:
    x, wide = (torch.randn(1, model.tokens, width * model.hidden) for width in (1, 4))
    row, wide_row = x[0, 0], wide[0, 0]
    yield both_passes(
        "LayerNorm",
        lambda x, weight, bias: kernels.norm_and_skip(x, weight, bias, 1e-5)[0],
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        x,
        row,
        row,
    )
    yield both_passes(
        "RMSNorm",
        lambda x, weight: kernels.norm_and_skip(x, weight, None, 1e-5, centre=False)[0],
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-5),
        x,
        row,
    )
    yield both_passes(
        "bias, GELU",
        partial(kernels.bias_activation, activation=kernels.Activation("gelu_tanh")),
        lambda x, bias: F.gelu(x + bias, approximate="tanh"),
        wide,
        wide_row,
    )
    yield both_passes(
        "SwiGLU",
        lambda x: kernels.bias_activation(x, None, kernels.Activation("silu", gated=True)),
        plain_swiglu,
        wide,
    )
    yield both_passes(
        "bias, dropout, add",
        partial(kernels.bias_dropout_add, dropout=DROPOUT),
        lambda x, bias, residual: residual + F.dropout(x + bias, DROPOUT.probability),
        x,
        row,
        x,
    )


def plain_swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def attention_cases(model: Model) -> Iterator[Case]:
    qkv = torch.randn(1, model.tokens, 3 * model.hidden)
    plain = kernels.Heads(model.hidden // HEAD_SIZE, 1, HEAD_SIZE)
    turned = plain._replace(rotary=kernels.Rotary(HEAD_SIZE, 10000.0))
    causal = kernels.AttentionOptions(HEAD_SIZE**-0.5)
    variants = {
        "": (plain, causal),
        ", dropout": (plain, causal._replace(dropout=DROPOUT)),
        ", rotary": (turned, causal),
        ", window": (plain, causal._replace(window=model.tokens // 8)),
    }
    for backend in "auto", "softmax":
        for name, (heads, options) in variants.items():
            yield both_passes(
                f"attention ({backend}){name}",
                partial(kernels.self_attention, heads=heads, options=options, choice=backend),
                partial(plain_attention, heads=heads, options=options),
                qkv,
            )


def plain_attention(qkv: Tensor, heads: kernels.Heads, options: kernels.AttentionOptions) -> Tensor:
    query, key, value = qkv.unflatten(2, (-1, 3, HEAD_SIZE)).transpose(1, 2).unbind(3)
    if heads.rotary:
        tables = kernels.rotary_tables(heads.rotary, qkv.shape[1], qkv.device)
        cos, sin = (table[: qkv.shape[1]] for table in tables)
        query, key = plain_rotary(query, cos, sin), plain_rotary(key, cos, sin)
    rate, mask = options.dropout.probability if options.dropout else 0.0, None
    if options.window:
        mask = torch.ones(qkv.shape[1], qkv.shape[1], dtype=torch.bool)
        mask = mask.tril().triu(1 - options.window)
    out = F.scaled_dot_product_attention(query, key, value, mask, rate, is_causal=mask is None)
    return out.transpose(1, 2).flatten(2)


def plain_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def linear_cases(model: Model) -> Iterator[Case]:
    for outputs in model.hidden, 4 * model.hidden, model.vocabulary:
        x, grad = torch.randn(model.tokens, model.hidden), torch.randn(model.tokens, outputs)
        weight, total = torch.randn(2, outputs, model.hidden)
        name = f"linear to {outputs}"
        yield Case(name, partial(matmul.project, x, weight), partial(F.linear, x, weight))
        yield Case(
            f"{name}, input gradient",
            partial(matmul.matmul, grad, weight),
            partial(torch.mm, grad, weight),
        )
        yield Case(
            f"{name}, weight gradient",
            partial(matmul.add_weight_gradient, total, grad, x),
            partial(total.addmm_, grad.T, x),
        )


def loss_cases(model: Model) -> Iterator[Case]:
    logits = torch.randn(model.tokens, model.vocabulary)
    targets, ones = torch.randint(model.vocabulary, (model.tokens,)), torch.ones(model.tokens)
    leaf = logits.clone().requires_grad_()

    def ours() -> None:
        lse = cpu.log_sum_exp(logits, model.vocabulary)
        cpu.cross_entropy_backward(logits, model.vocabulary, lse, targets, ones)

    yield Case(
        "cross-entropy", ours, lambda: torch.autograd.grad(F.cross_entropy(leaf, targets), leaf)
    )


def optimizer_cases(model: Model) -> Iterator[Case]:
    weight, grad, exp_avg, exp_avg_sq = torch.rand(4, model.vocabulary * model.hidden)
    weight.grad = grad
    step = kernels.AdamStep(1, 1e-3, 0.9, 0.999, 1e-8, 0.01, grad_factor=1.0)
    yield Case(
        "gradient norm", partial(cpu.sum_of_squares, grad), partial(torch.linalg.vector_norm, grad)
    )
    yield Case(
        "AdamW",
        partial(cpu.adamw, weight, grad, exp_avg, exp_avg_sq, None, step),
        torch.optim.AdamW([weight], fused=True).step,
    )


def milliseconds(function: Callable[[], object]) -> float:
    # One thread's CPU time leaves out whatever else the machine is doing.
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    function()
    return 1e3 * (clock() - start)


def report(case: Case, repeats: int) -> None:
    _warm_up, *pairs = (
        (milliseconds(case.ours), milliseconds(case.plain)) for _ in range(1 + repeats)
    )
    ours, plain = map(median, zip(*pairs, strict=True))
    print(f"{case.name:<34}{ours:>10.2f}{plain:>12.2f}{plain / ours:>9.2f}x", flush=True)


def main() -> None:
    sets = native.instruction_sets()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="small", help="whose shapes to use")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--instruction-set", choices=sets, default=sets[0])
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    kernels.keep_freed_memory()  # For both sides.
    print(f"{args.model}, fp32, {args.instruction_set}, threads: {args.threads}")
    print(f"{'':<34}{'ours (ms)':>10}{'torch (ms)':>12}{'speed-up':>10}")
    with native.instruction_set(args.instruction_set):
        for cases in row_cases, attention_cases, linear_cases, loss_cases, optimizer_cases:
            for case in cases(MODELS[args.model]):
                report(case, args.repeats)


if __name__ == "__main__":
    main()
