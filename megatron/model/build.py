"""Turns a layer's spec into a module whose weights are named, placed and initialised."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import nn

from megatron import kernels
from megatron.config.errors import UserError
from megatron.model.spec import LayerContext, LayerSpec, PipeModel
from megatron.parallel.boxes import Shape
from megatron.parallel.weight import Placement, Weight


def build_layer(
    spec: LayerSpec,
    context: LayerContext,
    weights: dict[str, Weight],
    first_users: Mapping[str, LayerSpec],
) -> nn.Module:
    """`weights` collects the rank's weights by global name, so a tied one is made only once.

    It starts as the first layer that uses it declares it, even if that is on another stage.
    """
    layer = _declare(spec, context)
    names = _global_names(spec, layer)
    for path, declared in list(layer.named_parameters(remove_duplicate=False)):
        name = names[declared]
        if name not in weights:
            first = first_users[name]
            source = declared if first is spec else _declared_by(first, name, context)
            weights[name] = _materialize(source, name, context)
        if weights[name].shape != declared.shape:
            raise UserError(
                f"layer {spec.name} wants {name} whole, but it is padded or split over TP ranks. "
                "Do not tie it, or use TP 1 and --make-vocab-size-divisible-by 1."
            )
        owner, _, attribute = path.rpartition(".")
        setattr(layer.get_submodule(owner), attribute, weights[name])
    layer = layer.to(context.device)
    if is_built_in(layer):
        _shortcut_attributes(layer)
    return layer


def weight_shapes(model: PipeModel) -> list[dict[str, Shape]]:
    """Each layer's weights by global name, unsharded and unpadded, without allocating any."""
    names = [spec.name for spec in model.layers]
    if len(set(names)) < len(names):
        raise UserError(f"two layers are named {max(names, key=names.count)}. Rename one.")
    if slashed := [name for name in names if "/" in name]:
        raise UserError(
            f"a layer is named {slashed[0]}, but checkpoints keep / for themselves. Rename it."
        )
    shapes = []
    for spec in model.layers:
        with torch.device("meta"):
            layer = spec.build(LayerContext(spec.name))
        shapes.append(
            {
                name: weight.placement.shape if isinstance(weight, Weight) else tuple(weight.shape)
                for weight, name in _global_names(spec, layer).items()
            }
        )
    return shapes


def own_layers(model: PipeModel, plain: PipeModel) -> list[str]:
    """The names of the layers that `model` adds to `plain`, changes, moves or leaves out."""
    specs = {spec.name: spec for spec in plain.layers}
    kept = [spec.name for spec in model.layers if spec.name in specs]
    in_order = [name for name in specs if name in kept]
    own = {name for name, expected in zip(kept, in_order, strict=True) if name != expected}
    for spec in model.layers:
        if spec.name not in specs:
            own.add(spec.name)
        elif spec.build is not specs[spec.name].build:
            with torch.device("meta"):
                layers = [each.build(LayerContext(spec.name)) for each in (spec, specs[spec.name])]
            if not is_built_in(layers[0]) or _parts(layers[0]) != _parts(layers[1]):
                own.add(spec.name)
    return sorted(own | (specs.keys() - kept))


def is_built_in(layer: nn.Module) -> bool:
    """Whether only our own code runs in it, which leaves torch's random generator alone."""
    return all(
        type(module).__module__.startswith("megatron.")
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        for module in layer.modules()
    )


def _parts(layer: nn.Module) -> dict[str, type]:
    return {path: type(module) for path, module in layer.named_modules()}


def _shortcut_attributes(layer: nn.Module) -> None:
    """torch finds a module's parts only after a failed lookup: a twentieth of a block's Python."""
    for module in layer.modules():
        vars(module).update(module._parameters | module._modules | module._buffers)


def _declare(spec: LayerSpec, context: LayerContext) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        # Plain torch modules initialise themselves; this makes them do it alike on every layout.
        torch.default_generator.manual_seed(kernels.random_key(context.seed, spec.name))
        return spec.build(dataclasses.replace(context, name=spec.name))


def _declared_by(spec: LayerSpec, name: str, context: LayerContext) -> nn.Parameter:
    names = _global_names(spec, _declare(spec, context))
    return next(declared for declared in names if names[declared] == name)


def _global_names(spec: LayerSpec, layer: nn.Module) -> dict[nn.Parameter, str]:
    return {
        weight: spec.tied.get(path, f"{spec.name}.{path}")
        for path, weight in layer.named_parameters()
    }


def _materialize(declared: nn.Parameter, name: str, context: LayerContext) -> Weight:
    if isinstance(declared, Weight):
        return declared.materialize(name, context.seed, context.device, context.dtype)
    values = declared.detach().to(context.device, context.dtype).contiguous()
    placement = Placement.replicated(tuple(values.shape))
    return Weight.named(name, values, placement, declared.requires_grad)
