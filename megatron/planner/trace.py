"""Measures the footprint of a layer that declares none, by running it on the meta device.

There each operation gives tensors of the right size without any memory behind them, and our
kernels allocate what they would on a GPU. A census adds up the tensors that are alive.
"""

import dataclasses
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron.model.batch import MicroBatch
from megatron.model.build import build_layer
from megatron.model.context import LayerContext
from megatron.model.module import Footprint, Load
from megatron.model.spec import LayerSpec
from megatron.parallel.detours import Echo
from megatron.parallel.residual import ResidualStream
from megatron.parallel.weight import Postponed
from megatron.pipeline.segment import BuiltLayer, Segment, fresh_leaf


def traced_footprint(
    spec: LayerSpec, context: LayerContext, load: Load, hidden: int, is_first: bool, is_last: bool
) -> Footprint:
    group = dataclasses.replace(context.tp_group, transport=Echo(context.tp_group))
    residual = ResidualStream(group, context.residual.split and not is_last)
    context, shape = (
        context.replace(residual=residual),
        (load.tokens // load.seq_length, load.seq_length),
    )
    with torch.random.fork_rng(devices=[]), torch.device("meta"), _FusedAttention():
        module = build_layer(spec, context, {}, {}).train(load.trains)
        layer = BuiltLayer(
            int(not is_first), spec, spec.context(context), module, None if is_last else hidden
        )
        # The work on the weights' gradients takes no memory, but what it needs may stay alive.
        postponed: deque[Postponed] = deque(maxlen=None if load.splits_backward else 0)
        for weight in layer.weights:
            weight.main_grad = torch.empty_like(weight, dtype=torch.float32)
            weight.postponed = None if weight.is_pooled else postponed
        ids, segment = torch.empty(shape, dtype=torch.int64), Segment([layer], residual)
        batch = MicroBatch(ids, ids, torch.empty(shape), ids, None, 0)
        x = torch.empty(
            shape[0], residual.held_length(shape[1]), hidden, dtype=context.residual_dtype
        )
        grad, leaf = torch.empty(()) if is_last else x, fresh_leaf(ids if is_first else x)
        with torch.no_grad(), _Census() as census:
            own_output = segment(leaf, batch).nbytes
        if not load.trains:
            return Footprint(forward=census.peak - own_output)
        forward = census.peak - own_output
        with _Census() as census:
            output = segment(leaf, batch)
            kept = census.now - own_output
            segment.backward(leaf, output, grad.to(output.dtype))
            output = leaf.grad = None  # type: ignore[assignment]
        return Footprint(max(0, kept), forward, census.peak - own_output, census.now)


class _Census(TorchDispatchMode):
    """The bytes of the tensors that operations have made, now and at their peak."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or function._schema.is_mutable):
            given = {id(x.untyped_storage()) for x in tree_leaves(args) if isinstance(x, Tensor)}
            for storage in (
                x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)
            ):
                if id(storage) not in given:
                    self._add(storage.nbytes())
                    weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


class _FusedAttention(TorchFunctionMode):
    """On the meta device alone, torch's attention would store its scores."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.scaled_dot_product_attention and len(args) >= 3 and args[0].ndim == 4:
            return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*args[:3])[0]
        return function(*args, **(kwargs or {}))
