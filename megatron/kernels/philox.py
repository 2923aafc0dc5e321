"""Random numbers as a pure function of a key and a counter: Philox4x32-10 (Salmon et al., 2011).

An ordinary generator has a state, so what a rank draws depends on all that it drew before, and so
on the layout. Philox has none: ten rounds of multiplying and mixing turn a key and a counter into
four random words. Here the key names a weight or a dropout site, and the counter names an element's
place in the global, unsharded run. Each rank draws only the elements that it holds, every layout
draws the same values, backward draws a mask again instead of keeping it, and nothing is saved.

This file defines the counters. The C++ and Triton backends draw the same words from them.
"""

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def random_key(seed: int, name: str) -> int:
    """The 63-bit key of a named weight or dropout site."""
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class TokenShard(NamedTuple):
    """A rank's part of a micro-batch's tokens.

    Each sample is cut into 2 x `cp_ranks` chunks, of which `cp_rank` r holds the r-th from each
    end. Those tokens lie end to end, and are dealt out to the `ranks` of TP in runs.
    """

    rank: int = 0
    ranks: int = 1
    run: int = 1
    cp_rank: int = 0
    cp_ranks: int = 1


class Dropout(NamedTuple):
    """One site's dropout for one micro-batch, whose rows are consecutive samples of the stream.

    Element (sample, head, row, column) is kept if word `column % 4` of the block at counter
    (column // 4, row, head, sample) reaches `threshold`. No tensor size enters the counter.
    Hidden states count as head 0, with positions for rows and channels for columns.
    """

    probability: float
    key: int
    #: A GPU reads it from an int64 scalar, so that a CUDA graph serves every micro-batch.
    first_sample: int | Tensor
    #: For hidden states, of which a rank may hold only some tokens. Attention sees them all.
    shard: TokenShard = TokenShard()

    @property
    def threshold(self) -> int:
        return int(self.probability * 2**32)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.probability)


def philox(key: int, *counter: Tensor) -> Tensor:
    """Four random 32-bit words, on a new last axis, for four int64 counters that broadcast."""
    c0, c1, c2, c3 = (word & _WORD for word in torch.broadcast_tensors(*counter))
    k0, k1 = key & _WORD, key >> 32
    for _ in range(10):
        # A product may wrap in int64, which leaves its 64 bits intact.
        p0, p1 = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c2 = ((p1 >> 32) & _WORD) ^ c1 ^ k0, ((p0 >> 32) & _WORD) ^ c3 ^ k1
        c1, c3 = p1 & _WORD, p0 & _WORD
        k0, k1 = (k0 + _KEY_STEPS[0]) & _WORD, (k1 + _KEY_STEPS[1]) & _WORD
    return torch.stack([c0, c1, c2, c3], dim=-1)


def keep_mask(dropout: Dropout, like: Tensor, first_head: int = 0, first_row: int = 0) -> Tensor:
    """Which elements of a [sample, head, row, column] tensor survive."""
    sample, head, row = (torch.arange(size, device=like.device) for size in like.shape[:3])
    places = sample.view(-1, 1, 1), first_head + head.view(-1, 1), first_row + row
    return _words(dropout, *places, like.shape[3]) >= dropout.threshold


def hidden_keep_mask(dropout: Dropout, like: Tensor) -> Tensor:
    """Which elements survive of a rank's hidden states, [sample, position, channel]."""
    return _hidden_words(dropout, like) >= dropout.threshold


def hidden_jitter(site: Dropout, like: Tensor) -> Tensor:
    """A float32 factor for each element of hidden states, within the site's `probability` of 1."""
    return 1 + site.probability * (_hidden_words(site, like) / 2**31 - 1)


def _hidden_words(dropout: Dropout, like: Tensor) -> Tensor:
    (samples, held, channels), (rank, ranks, run, cp_rank, cp_ranks) = like.shape, dropout.shard
    row = torch.arange(samples * held, device=like.device).view(samples, held)
    token, length = (row // run * ranks + rank) * run + row % run, held * ranks
    place, chunk = token % length, length // 2
    position = place + chunk * torch.where(place < chunk, cp_rank, 2 * cp_ranks - 2 - cp_rank)
    return _words(dropout, token // length, torch.zeros_like(row), position, channels)


def _words(dropout: Dropout, sample: Tensor, head: Tensor, row: Tensor, columns: int) -> Tensor:
    """The words of the rows at three indexes that broadcast, with the columns on a last axis."""
    block = torch.arange((columns + 3) // 4, device=row.device)
    places = row, head, dropout.first_sample + sample
    words = philox(dropout.key, block, *(each.unsqueeze(-1) for each in places))
    return words.flatten(-2)[..., :columns]


def standard_normal(key: int, index: Tensor) -> Tensor:
    """Value number `index` of a key's N(0, 1) stream.

    Box-Muller makes the block at counter `index // 4` into four values: the cosine and the sine
    of words 0 and 1, then those of words 2 and 3. A uniform is a word's top 23 bits, centred.
    """
    block, zero = index >> 2, torch.zeros_like(index)
    uniform = ((philox(key, block, block >> 32, zero, zero) >> 9).float() + 0.5) / 2**23
    pair = torch.where((index & 2 == 0).unsqueeze(-1), uniform[..., :2], uniform[..., 2:])
    radius, angle = (-2 * pair[..., 0].log()).sqrt(), 2 * torch.pi * pair[..., 1]
    return radius * torch.where(index & 1 == 0, angle.cos(), angle.sin())
