"""A made-up decoding step, for the check of the kernels at the start of a run."""

from collections.abc import Iterator
from functools import partial

import torch

from megatron import kernels
from megatron.engine.attention_choice import attention_modules
from megatron.engine.spec import EngineSpec
from megatron.kernels.check import Call, checked_cap
from megatron.model.context import DTYPES
from megatron.parallel.world import World

#: So many that every split of the keys takes several steps.
_LENGTH = 4500
#: The second row has too few keys to give each split some.
_STARTS = [[3], [_LENGTH - 70]]


def decoding_calls(spec: EngineSpec, world: World) -> Iterator[Call]:
    """A call for each kind of attention, with the very binary that this rank's layers need."""
    device, dtype = world.device, DTYPES[spec.config.precision.name]
    random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    for module in attention_modules(spec, world):
        groups, sharing, channels, rotary = module.heads
        qkv = random(len(_STARTS), 1, groups * (sharing + 2) * channels, dtype=dtype)
        cache = random(2, len(_STARTS), groups, _LENGTH + 1, channels, dtype=dtype)
        tables = kernels.rotary_tables(rotary, _LENGTH + 1, device) if rotary else (None, None)
        options = module.options._replace(
            document_start=torch.tensor(_STARTS, dtype=torch.int32, device=device),
            alibi_slopes=None if module.slopes is None else random(groups * sharing) / _LENGTH,
            soft_cap=checked_cap(module.options.soft_cap),
        )
        length = torch.tensor([_LENGTH], device=device)
        interleaved = rotary is not None and rotary.interleaved
        yield Call("decode_attention", (qkv, cache, length, *tables, options, interleaved), {})
