"""Pretrain GPT models with tensor, pipeline and data parallelism: one run, any layout.

What this module exports is the public API, which docs/api.md describes.
"""

import importlib
from typing import TYPE_CHECKING, Any

from megatron import _build

if TYPE_CHECKING:
    from megatron.config.errors import UserError
    from megatron.model.batch import MicroBatch
    from megatron.model.spec import LayerContext, LayerSpec, PipeModel
    from megatron.training.entry import pretrain

__version__ = "0.1.0"
__all__ = ["LayerContext", "LayerSpec", "MicroBatch", "PipeModel", "UserError", "pretrain"]

#: Imported on first use, so that `megatron --help` does not wait for torch.
_HOMES = {
    "LayerContext": "model.spec",
    "LayerSpec": "model.spec",
    "MicroBatch": "model.batch",
    "PipeModel": "model.spec",
    "UserError": "config.errors",
    "pretrain": "training.entry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name != "UserError":
        _build.require_extension()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
