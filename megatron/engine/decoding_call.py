"""A made-up decoding step, for the check of the kernels at the start of a run."""

from functools import partial

import torch

from megatron import kernels
from megatron.config.model import ModelConfig
from megatron.kernels.check import Call
from megatron.model.attention import attention_heads
from megatron.parallel.world import World

#: So many that every split of the keys takes several steps.
_LENGTH = 4500
#: The second row has too few keys to give each split some.
_STARTS = [[3], [_LENGTH - 70]]


def decoding_call(model: ModelConfig, dtype: torch.dtype, world: World) -> Call:
    """It needs the very binary that this rank's layers will."""
    device, heads = world.device, attention_heads(model, world.tp_group.size)
    groups, sharing, channels, rotary = heads
    random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    qkv = random(len(_STARTS), 1, groups * (sharing + 2) * channels, dtype=dtype)
    cache = random(2, len(_STARTS), groups, _LENGTH + 1, channels, dtype=dtype)
    tables = kernels.rotary_tables(rotary, _LENGTH + 1, device) if rotary else (None, None)
    scores = kernels.AttentionOptions(
        channels**-0.5,
        document_start=torch.tensor(_STARTS, dtype=torch.int32, device=device),
        alibi_slopes=random(groups * sharing) / _LENGTH if model.positions == "alibi" else None,
    )
    length = torch.tensor([_LENGTH], device=device)
    return Call("decode_attention", (qkv, cache, length, *tables, scores), {})
