"""What one tensor-parallel rank holds of each layer, read from a copy built without storage."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from megatron.model.block import Block
from megatron.model.build import is_built_in
from megatron.model.spec import LayerContext, LayerSpec
from megatron.parallel.group import Group
from megatron.parallel.residual import ResidualStream
from megatron.parallel.weight import Weight
from megatron.pipeline.layout import PipelineLayout
from megatron.pipeline.partition import layer_flops


class Share(NamedTuple):
    """A rank's part of those weights of a layer that go into one bucket."""

    tied_name: str | None
    is_vector: bool
    is_replicated: bool
    trainable: bool
    elements: int


@dataclass(frozen=True, eq=False)
class Layer:
    """Alike layers are one object, so what is worked out for one can be cached for all."""

    module: type[nn.Module]
    shares: tuple[Share, ...]
    #: Of one token's forward pass, over all TP ranks.
    flops: int
    recomputable: bool
    tokenwise: bool
    is_built_in: bool

    @property
    def matrices(self) -> list[Share]:
        return [share for share in self.shares if not share.is_vector]


def sketch_layers(layout: PipelineLayout, tensor_size: int, frozen: bool) -> list[Layer]:
    stream = ResidualStream(Group(0, tensor_size))
    layers: list[Layer] = []
    distinct: dict[object, Layer] = {}
    specs = layout.model.layers
    for number, (spec, shapes) in enumerate(zip(specs, layout.layer_shapes, strict=True)):
        if number and _repeats(spec, specs[number - 1]):
            layers.append(layers[-1])
            continue
        with torch.device("meta"):
            module = spec.build(LayerContext(spec.name, stream=stream))
        shares = tuple(_shares(module, spec.tied, frozen))
        traits = spec.recomputable, spec.tokenwise, is_built_in(module)
        fields = type(module), shares, layer_flops(spec, shapes), *traits
        layers.append(distinct.setdefault(fields, Layer(*fields)))
    return layers


def once_each(shares: Iterable[Share]) -> list[Share]:
    """A tied weight is one tensor, however many of a rank's layers use it."""
    return list({share.tied_name or place: share for place, share in enumerate(shares)}.values())


def _shares(module: nn.Module, tied: Mapping[str, str], frozen: bool) -> Iterator[Share]:
    elements: Counter[tuple[str | None, bool, bool, bool]] = Counter()
    for path, weight in module.named_parameters():
        is_replicated = not isinstance(weight, Weight) or weight.placement.is_replicated
        kind = tied.get(path), weight.ndim < 2, is_replicated, weight.requires_grad and not frozen
        elements[kind] += weight.numel()
    return (Share(*kind, count) for kind, count in elements.items())


def _repeats(spec: LayerSpec, previous: LayerSpec) -> bool:
    """Only our own block is known to be built alike under any name."""
    build, other = spec.build, previous.build
    return (
        isinstance(build, partial)
        and isinstance(other, partial)
        and build.func is other.func is Block
        and build.args == other.args
        and dataclasses.replace(spec, name=previous.name, build=other) == previous
    )
