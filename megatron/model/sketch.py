"""What a model declares, read from its layers without allocating or running any."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import nn

from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.model.context import LayerContext
from megatron.model.module import MegatronModule, declaring, flops_of
from megatron.model.spec import LayerSpec, PipeModel, build_module
from megatron.parallel.boxes import Shape
from megatron.parallel.weight import Role, Weight


class Declaration(NamedTuple):
    """What one layer states of itself, whatever the layout."""

    #: Its weights by global name, unsharded and unpadded.
    shapes: dict[str, Shape]
    #: The FLOPs of one token's forward pass.
    flops: int
    #: The index of the first layer that is built alike, and so has the same costs.
    twin: int
    is_built_in: bool
    #: The flags that its modules claim.
    flags: set[str]


def sketch(spec: LayerSpec, context: LayerContext) -> nn.Module:
    """The layer on the meta device. `context` is that of the whole model."""
    with torch.device("meta"):
        return build_module(spec.build, spec.context(context))


def declarations(model: PipeModel, context: LayerContext, seq_length: int = 1) -> list[Declaration]:
    """Reads each layer's declaration. The context's table of metrics also gains their names."""
    names = [spec.name for spec in model.layers]
    if len(set(names)) < len(names):
        raise UserError(f"two layers are named {max(names, key=names.count)}. Rename one.")
    if slashed := [name for name in names if "/" in name]:
        raise UserError(
            f"a layer is named {slashed[0]}, but checkpoints keep / for themselves. Rename it."
        )
    found, twins = [], dict[Hashable, int]()
    for index, spec in enumerate(model.layers):
        layer = sketch(spec, context)
        weights = global_names(spec, layer)
        shapes = {name: global_shape(weight) for weight, name in weights.items()}
        flops = flops_of(layer, seq_length) if spec.flops is None else spec.flops
        built_in, trained = is_built_in(layer), [weight.requires_grad for weight in weights]
        ends = index == 0, index == len(names) - 1
        traits = spec.recomputable, spec.splits_sequence, spec.tokenwise, *spec.tied.items()
        likeness = _settings(layer), flops, built_in, ends, traits, *shapes.values(), *trained
        flags = {name for module in declaring(layer) for name in module.flags.split()}
        found.append(Declaration(shapes, flops, twins.setdefault(likeness, index), built_in, flags))
    return found


def unread_flags(declared: list[Declaration], config: ModelConfig) -> list[str]:
    """The flags that are set, but belong to modules that the user has replaced in every layer."""
    claimed = (name for kind in _kinds(MegatronModule) for name in kind.flags.split())
    read = {name for each in declared for name in each.flags}
    return config.set_flags(*dict.fromkeys(name for name in claimed if name not in read))


def _kinds(base: type[MegatronModule]) -> list[type[MegatronModule]]:
    return [base, *(kind for child in base.__subclasses__() for kind in _kinds(child))]


def weight_shapes(model: PipeModel, config: ModelConfig) -> dict[str, Shape]:
    layers = declarations(model, LayerContext(config))
    return {name: shape for layer in layers for name, shape in layer.shapes.items()}


def own_layers(model: PipeModel, plain: PipeModel, config: ModelConfig) -> list[str]:
    """The names of the layers that `model` adds to `plain`, changes, moves or leaves out."""
    specs = {spec.name: spec for spec in plain.layers}
    kept = [spec.name for spec in model.layers if spec.name in specs]
    in_order = [name for name in specs if name in kept]
    own = {name for name, expected in zip(kept, in_order, strict=True) if name != expected}
    for spec in model.layers:
        if spec.name not in specs:
            own.add(spec.name)
        elif spec.build is not specs[spec.name].build:
            layer, original = (
                sketch(each, LayerContext(config)) for each in (spec, specs[spec.name])
            )
            if not is_built_in(layer) or _parts(layer) != _parts(original):
                own.add(spec.name)
    return sorted(own | (specs.keys() - kept))


def is_built_in(layer: nn.Module) -> bool:
    """Whether only our own code runs in it, which declares its costs and suits a CUDA graph."""
    return all(
        type(module).__module__.startswith("megatron.")
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        for module in layer.modules()
    )


def as_declared(parameter: nn.Parameter, layer: nn.Module, context: LayerContext) -> Weight:
    """A plain torch parameter counts as one that acts on the residual stream."""
    if isinstance(parameter, Weight):
        return parameter
    role: Role = "vector" if parameter.ndim < 2 else "matrix"
    if any(isinstance(each, nn.Embedding) and each.weight is parameter for each in layer.modules()):
        role = "embedding"
    declared = context.weight(*parameter.shape, role=role)
    declared.requires_grad_(parameter.requires_grad)
    return declared


def global_names(spec: LayerSpec, layer: nn.Module) -> dict[nn.Parameter, str]:
    return {
        weight: spec.tied.get(path, f"{spec.name}.{path}")
        for path, weight in layer.named_parameters()
    }


def global_shape(weight: nn.Parameter) -> Shape:
    return weight.placement.shape if isinstance(weight, Weight) else tuple(weight.shape)


def _settings(layer: nn.Module) -> Hashable:
    """Its modules' types and plain attributes. A user's `repr` may not work on the meta device."""
    return tuple(
        (
            type(module),
            *(repr(v) for v in vars(module).values() if isinstance(v, int | float | str | tuple)),
        )
        for module in layer.modules()
    )


def _parts(layer: nn.Module) -> dict[str, type]:
    return {path: type(module) for path, module in layer.named_modules()}
