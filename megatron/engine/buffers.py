"""The state that layers own beside their weights, as torch's buffers, to and from a checkpoint.

A checkpoint holds float32. So a buffer of a type that float32 cannot hold is stored byte by byte.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron.checkpoint.load import Checkpoint
from megatron.config.errors import UserError
from megatron.optim.rules import BUFFER
from megatron.parallel.boxes import Box
from megatron.parallel.placement import Shard
from megatron.pipeline.segment import BuiltLayer
from megatron.pretrained.reader import Pretrained


def copied_buffers(layers: Sequence[BuiltLayer], prefix: str) -> list[tuple[str, Shard]]:
    return [(BUFFER, _shard(name, buffer)) for name, buffer in _buffers(layers, prefix)]


def load_buffers(layers: Sequence[BuiltLayer], checkpoint: Checkpoint, prefix: str = "") -> None:
    """Loads the buffers that the checkpoint has. The others stay as their layers made them."""
    for name, buffer in _buffers(layers, prefix):
        stored = checkpoint.manifest.tensors.get(name)
        if stored is None or BUFFER not in stored.kinds:
            continue
        shard = _shard(name, buffer)
        if shard.shape != stored.shape:
            raise UserError(
                f"the buffer {name} has another size or type in {checkpoint.path}. Use the layer "
                "that it was trained with, or register the buffer with persistent=False."
            )
        checkpoint.fill([(BUFFER, shard)])
        values = shard.values
        if not _fits_float32(buffer):
            values = values.to(torch.uint8).view(buffer.dtype)
        buffer.detach().copy_(values.view(buffer.shape))


def load_pretrained_buffers(layers: Sequence[BuiltLayer], source: Pretrained) -> None:
    """A checkpoint of ours may also hold those of training, and of a user's layers."""
    if source.checkpoint:
        load_buffers(layers, source.checkpoint)
        return
    shapes = source.buffers
    for name, buffer in _buffers(layers, ""):
        if name in shapes:
            buffer.detach().copy_(source.read(name, Box.whole(shapes[name])))


def _buffers(layers: Sequence[BuiltLayer], prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The buffers that torch's `state_dict` holds."""
    for layer in layers:
        if buffers := dict(layer.module.named_buffers()):
            kept = layer.module.state_dict(keep_vars=True)
            for path in (path for path in buffers if path in kept and buffers[path].numel()):
                yield f"{prefix}{layer.spec.name}.{path}", buffers[path]


def _shard(name: str, buffer: Tensor) -> Shard:
    flat = buffer.detach().cpu().contiguous().view(-1)
    values = (flat if _fits_float32(buffer) else flat.view(torch.uint8)).to(
        torch.float32, copy=True
    )
    return Shard(name, (len(values),), Box.whole((len(values),)), values)


def _fits_float32(buffer: Tensor) -> bool:
    return buffer.is_floating_point() and buffer.element_size() <= 4
