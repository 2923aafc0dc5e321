"""Low-rank adapters (Hu et al., 2021). Each lives in the linear layer that it adapts."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from megatron.config.errors import UserError
from megatron.config.posttrain import LoraConfig
from megatron.model.build import weight_shapes
from megatron.model.spec import LayerContext, LayerSpec, PipeModel
from megatron.parallel.linear import ColumnParallelLinear, RowParallelLinear, linear
from megatron.parallel.residual import ResidualStream
from megatron.parallel.weight import Placement, Weight
from megatron.pretrained.hf.family import SCORE

_LOCAL = ResidualStream()


class AdaptedLinear(nn.Module):
    """W x + scale B A x. Of A and B, the one on W's split side is split alike."""

    def __init__(
        self, base: ColumnParallelLinear | RowParallelLinear, config: LoraConfig, lr_factor: float
    ) -> None:
        super().__init__()
        self.weight, self.bias, self.stream = (
            base.weight.requires_grad_(False),
            base.bias,
            base.stream,
        )
        self.is_column = isinstance(base, ColumnParallelLinear)
        self.scale = config.lora_alpha / config.lora_rank
        (outputs, inputs), rank, group = (
            base.weight.placement.shape,
            config.lora_rank,
            base.stream.group,
        )
        if self.is_column:
            a, b = Placement.replicated((rank, inputs)), Placement.split((outputs, rank), 0, group)
        else:
            a, b = Placement.split((rank, inputs), 1, group), Placement.replicated((outputs, rank))
        # The variance of torch's Kaiming-uniform default.
        self.lora_a, self.lora_b = Weight.declare(a, std=(3 * inputs) ** -0.5), Weight.declare(b)
        self.lora_a.lr_factor = self.lora_b.lr_factor = lr_factor
        self._merged: Tensor | None = None

    def forward(self, x: Tensor, *, add_bias: bool = True) -> Tensor:
        bias = self.bias if add_bias and self.is_column else None
        source, sink = (self.stream, _LOCAL) if self.is_column else (_LOCAL, self.stream)
        if self._merged is not None:
            return linear(x, self._merged, bias, source, sink)
        # Between the two the few channels are held as the residual stream is.
        low = linear(x, self.lora_a, None, _LOCAL, sink) * self.scale
        return linear(x, self.weight, bias, source, sink) + linear(
            low, self.lora_b, None, source, _LOCAL
        )

    @contextlib.contextmanager
    def merged(self) -> Iterator[None]:
        """Into a copy: subtracting the adapter again would not give W back to the bit."""
        with torch.no_grad():
            wide = torch.addmm(
                self.weight.float(), self.lora_b.float(), self.lora_a.float(), alpha=self.scale
            )
        self._merged = wide.to(self.weight.dtype)
        del wide
        try:
            yield
        finally:
            self._merged = None


@contextlib.contextmanager
def merged(layers: Iterable[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in (each for layer in layers for each in layer.modules()):
            if isinstance(module, AdaptedLinear):
                stack.enter_context(module.merged())
        yield


def with_adapters(model: PipeModel, config: LoraConfig, lr: float | None) -> PipeModel:
    if not config.lora_rank:
        return model
    factor = config.lora_lr / (lr or config.lora_lr)
    layers = (
        dataclasses.replace(each, build=partial(_adapt, each, config, factor))
        for each in model.layers
    )
    adapted = dataclasses.replace(model, layers=tuple(layers))
    names = [name for layer in weight_shapes(adapted) for name in layer if name.endswith(".lora_a")]
    for target in config.lora_targets:
        if not any(target in name.removesuffix(".lora_a") for name in names):
            raise UserError(
                f"--lora-targets {target} matches no linear layer. They are named like "
                "blocks.0.attention.qkv, .attention.output, .mlp.up and .mlp.down."
            )
    return adapted


def _adapt(
    spec: LayerSpec, config: LoraConfig, lr_factor: float, context: LayerContext
) -> nn.Module:
    layer = spec.build(context)
    if config.only_optimize_lora:
        for path, weight in layer.named_parameters():
            weight.requires_grad_(f"{spec.name}.{path}" == SCORE)  # a new head has all to learn
    for path, module in list(layer.named_modules()):
        is_target = any(target in f"{spec.name}.{path}" for target in config.lora_targets)
        if is_target and isinstance(module, ColumnParallelLinear | RowParallelLinear):
            layer.set_submodule(path, AdaptedLinear(module, config, lr_factor))
    return layer
