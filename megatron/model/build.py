"""Turns a layer's spec into a module whose weights are named, placed and initialised."""

from collections.abc import Mapping

import torch
from torch import nn

from megatron import kernels
from megatron.config.errors import UserError
from megatron.model.context import LayerContext
from megatron.model.sketch import as_declared, global_names, is_built_in
from megatron.model.spec import LayerSpec
from megatron.parallel.placement import PARTIAL
from megatron.parallel.weight import Weight


def build_layer(
    spec: LayerSpec,
    context: LayerContext,
    weights: dict[str, Weight],
    first_users: Mapping[str, LayerSpec],
) -> nn.Module:
    """Builds a layer with the whole model's `context`, and adds its weights to the rank's.

    A tied weight is made only once. It starts as the first layer that uses it declares it, even if
    that is on another stage.
    """
    layer = _declare(spec, context)
    names, residual = global_names(spec, layer), spec.context(context).residual
    for path, declared in list(layer.named_parameters(remove_duplicate=False)):
        name = names[declared]
        if name not in weights:
            first = first_users.get(name, spec)
            weights[name] = _materialize(first, layer if first is spec else None, name, context)
        if weights[name].shape != declared.shape:
            raise UserError(
                f"layer {spec.name} wants {name} whole, but it is padded or split over TP ranks. "
                "Do not tie it, or use TP 1 and --make-vocab-size-divisible-by 1."
            )
        own = declared.placement if isinstance(declared, Weight) else residual.placement(())
        if (own.axes.tp == PARTIAL) != (weights[name].placement.axes.tp == PARTIAL):
            raise UserError(
                f"layer {spec.name} shares {name} with a layer that sees other tokens or heads on "
                "a TP rank. Do not tie it, or drop --sequence-parallel."
            )
        owner, _, attribute = path.rpartition(".")
        setattr(layer.get_submodule(owner), attribute, weights[name])
    layer = layer.to(context.device)
    if is_built_in(layer):
        _shortcut_attributes(layer)
    return layer


def _shortcut_attributes(layer: nn.Module) -> None:
    """torch finds a module's parts only after a failed lookup: a twentieth of a block's Python."""
    for module in layer.modules():
        vars(module).update(module._parameters | module._modules | module._buffers)


def _declare(spec: LayerSpec, context: LayerContext) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        # Plain torch modules initialise themselves; this makes them do it alike on every layout.
        torch.default_generator.manual_seed(kernels.random_key(context.seed, spec.name))
        return spec.build(spec.context(context))


def _materialize(
    spec: LayerSpec, layer: nn.Module | None, name: str, context: LayerContext
) -> Weight:
    layer = _declare(spec, context) if layer is None else layer
    found = next(weight for weight, its in global_names(spec, layer).items() if its == name)
    if isinstance(found, Weight):
        return found.materialize(name, context.seed, context.device, context.dtype)
    values = found.detach().to(context.device, context.dtype).contiguous()
    return as_declared(found, layer, spec.context(context)).holding(name, values)
