"""A model as a list of layer descriptions, of which a rank builds only its own."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from megatron.config.errors import UserError
from megatron.model.batch import MicroBatch, unmasked_tokens
from megatron.model.context import LayerContext
from megatron.model.module import MegatronModule
from megatron.parallel.residual import ResidualStream

Build = Callable[[LayerContext], nn.Module]


def build_module(build: Build, context: LayerContext) -> nn.Module:
    """Calls `build`, and refuses what cannot be a layer or a branch."""
    module = None if isinstance(build, nn.Module) else build(context)
    if isinstance(module, MegatronModule | torch.jit.ScriptModule):  # A script has no signature.
        return module
    with contextlib.suppress(TypeError):
        if isinstance(module, nn.Module) and inspect.signature(module.forward).bind("x", "batch"):
            return module
    raise UserError(
        f"{context.name} needs a class or a function that takes the context, and gives a module "
        f"with forward(x, batch). It got {type(build if module is None else module).__name__}."
    )


@dataclass(frozen=True)
class LayerSpec:
    """The description of a pipe layer, which is called as `layer(x, batch)`.

    The first layer's x is the tokens. The last returns the micro-batch's summed loss. Between
    layers passes one [sample, position, hidden] tensor.
    """

    #: Prefixes the names of the layer's weights, whichever stage it lands on.
    name: str
    build: Build
    #: What `--pp-partition-method type:REGEX` matches.
    kind: str = "layer"
    #: The global names of weights that other layers use too, by their path in this layer.
    tied: Mapping[str, str] = field(default_factory=dict)
    #: Whether its forward may be run a second time, to save memory.
    recomputable: bool = False
    #: Whether it can take and give one rank's share of the tokens, under --sequence-parallel.
    splits_sequence: bool = False
    #: The FLOPs of one token's forward pass. None leaves that to its modules.
    flops: int | None = None
    #: Whether it treats each token alone, apart from `CoreAttention`. Generation can then keep a
    #: KV cache. A last layer is then run on a few tokens at a time, which arrive as one sample.
    tokenwise: bool = False
    #: On the last layer: what the summed loss is divided by, itself summed over the global batch.
    denominator: Callable[[MicroBatch], Tensor] = unmasked_tokens
    #: A block's number, from 1.
    layer_number: int | None = None

    def context(self, model: LayerContext) -> LayerContext:
        """This layer's own context, from that of the whole model."""
        residual = model.residual if self.splits_sequence else ResidualStream(model.tp_group)
        return model.replace(name=self.name, layer_number=self.layer_number, residual=residual)


@dataclass(frozen=True)
class PipeModel:
    """A model: its pipe layers in order, and the width of what passes between them."""

    layers: tuple[LayerSpec, ...]
    hidden_size: int

    def with_blocks(
        self, *, attention: Build | None = None, mlp: Build | None = None, tokenwise: bool = False
    ) -> Self:
        """The same model with another attention or MLP in each block.

        `tokenwise` promises that they mix positions only in `CoreAttention`.
        """
        branches = {k: v for k, v in {"attention": attention, "mlp": mlp}.items() if v}

        def changed(spec: LayerSpec) -> LayerSpec:
            build, holds = partial(spec.build, **branches), tokenwise and spec.tokenwise
            return dataclasses.replace(spec, build=build, tokenwise=holds, splits_sequence=holds)

        layers = (changed(spec) if spec.layer_number else spec for spec in self.layers)
        return dataclasses.replace(self, layers=tuple(layers))


#: Is given the GPT that the flags describe, and returns the model to use.
Customize = Callable[[PipeModel], PipeModel]
