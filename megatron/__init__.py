"""Pretrain GPT models with tensor, pipeline and data parallelism: one run, any layout.

What this module exports is the public API, which docs/api.md describes.
"""

import importlib
from typing import TYPE_CHECKING, Any

from megatron import _build

if TYPE_CHECKING:
    from megatron.config.errors import UserError as UserError
    from megatron.model.batch import MicroBatch as MicroBatch
    from megatron.model.branches import Attention as Attention
    from megatron.model.branches import Mlp as Mlp
    from megatron.model.context import LayerContext as LayerContext
    from megatron.model.core_attention import CoreAttention as CoreAttention
    from megatron.model.linear import ColumnParallelLinear as ColumnParallelLinear
    from megatron.model.linear import RowParallelLinear as RowParallelLinear
    from megatron.model.spec import LayerSpec as LayerSpec
    from megatron.model.spec import PipeModel as PipeModel
    from megatron.optim.rules import ParamGroup as ParamGroup
    from megatron.optim.rules import UpdateRule as UpdateRule
    from megatron.optim.rules import UpdateStep as UpdateStep
    from megatron.training.entry import pretrain as pretrain

__version__ = "0.1.0"

#: Each name's module is imported on first use, so that `megatron --help` does not wait for torch.
_HOMES = {
    "UserError": "config.errors",
    "MicroBatch": "model.batch",
    **dict.fromkeys(("Attention", "Mlp"), "model.branches"),
    "LayerContext": "model.context",
    "CoreAttention": "model.core_attention",
    **dict.fromkeys(("ColumnParallelLinear", "RowParallelLinear"), "model.linear"),
    **dict.fromkeys(("LayerSpec", "PipeModel"), "model.spec"),
    **dict.fromkeys(("ParamGroup", "UpdateRule", "UpdateStep"), "optim.rules"),
    "pretrain": "training.entry",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name != "UserError":
        _build.require_extension()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
