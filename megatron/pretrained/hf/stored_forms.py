"""Other forms in which files hold a model's tensors, each shown lazily as the usual one."""

import re
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from megatron.config.errors import UserError
from megatron.config.printable import printable
from megatron.data.files import JSON
from megatron.parallel.boxes import Box, Shape
from megatron.pretrained.foreign.lazy import Lazy, part_of, selected
from megatron.pretrained.hf.family import Family
from megatron.pretrained.hf.tensors import Form

Tensors = dict[str, Lazy]

_SCALES = "_scale_inv"
_STACKED = {"gate_up_proj": "mlp.experts.up", "down_proj": "mlp.experts.down"}
_LAYER = re.compile(r"(?:model\.)?layers\.(\d{1,9})\.")


def fp8_block(config: Mapping[str, JSON], name: str) -> Shape | None:
    """The rows and columns that share a scale, if the weights are in DeepSeek's FP8."""
    match config.get("quantization_config") or None:
        case None:
            return None
        case {"quant_method": "fp8", "weight_block_size": [int(a), int(b)]} if min(a, b) > 0:
            return a, b
    raise UserError(
        f"{name} is quantized, and not as fp8 with two whole numbers in weight_block_size. Use the "
        "model that it was made from."
    )


def dequantized(tensors: Tensors, block: Shape) -> Tensors:
    """Each tensor that has scales, times those, in float32."""
    found = dict(tensors)
    for key in (key for key in tensors if key + _SCALES in tensors):
        values, scales = tensors[key], found.pop(key + _SCALES)
        steps = (1, *block)[-len(values.shape) :]
        blocks = tuple(-(-size // step) for size, step in zip(values.shape, steps, strict=False))
        if scales.shape != blocks:
            raise UserError(
                f"{printable(key + _SCALES)} is {scales.shape}, but weight_block_size makes it "
                f"{blocks}. Check that the files belong together."
            )
        found[key] = Lazy(values.shape, partial(_scaled, values, scales, steps))
    return found


def _scaled(values: Lazy, scales: Lazy, steps: Shape, box: Box) -> Tensor:
    factors = scales.whole().float()
    for dim, (first, size, step) in enumerate(zip(*box, steps, strict=True)):
        factors = factors.index_select(dim, torch.arange(first, first + size) // step)
    return values.read(box).float() * factors


def unstacked(tensors: Tensors, family: Family) -> Tensors:
    """One tensor an expert, where transformers 5 has saved its own stacks and names."""
    found = {}
    for key, tensor in tensors.items():
        layer, _, rest = key.partition(".mlp.")
        ours = _STACKED.get(rest.removeprefix("experts.")) if len(tensor.shape) == 3 else None
        if form := family.block_tensors.get(ours or ""):
            names = form.names if isinstance(form, Form) else (str(form),)
            for expert in range(tensor.shape[0]):
                for part, name in enumerate(names):
                    theirs = f"{layer}.{name}.weight".replace("*", str(expert))
                    found[theirs] = _chunk(selected(tensor, (expert,)), part, len(names))
        elif rest == "gate.weight" and (router := family.block_tensors.get("mlp.router")):
            found[f"{layer}.{router}.weight"] = tensor
        else:
            found[key] = tensor
    return found


def _chunk(matrix: Lazy, number: int, count: int) -> Lazy:
    rows, columns = matrix.shape
    first = number * rows // count
    return part_of(matrix, Box((first, 0), ((number + 1) * rows // count - first, columns)))


def without_layers(tensors: Tensors, layers: range) -> Tensors:
    def is_kept(key: str) -> bool:
        return not ((match := _LAYER.match(key)) and int(match[1]) in layers)

    return {key: tensor for key, tensor in tensors.items() if is_kept(key)}
