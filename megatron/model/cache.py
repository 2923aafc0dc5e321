"""The keys and values of the positions that generation has passed."""

import torch
from torch import Tensor

from megatron import kernels
from megatron.config.divisors import round_up
from megatron.kernels.attention.choice import KernelChoice

#: A growth copies the cache and ends its CUDA graph, so it adds a quarter, and at least this.
_LEAST_GROWTH = 256
#: Similar batches then reuse each other's freed memory.
_ROOM_MULTIPLE = 128


class KVCache:
    """One batch's keys and values on one rank. It takes the prompts, and then a token a pass.

    Its tensors stay where they are until it grows, so a CUDA graph can hold their addresses.
    """

    def __init__(self, prompt_length: int, longest: int, device: torch.device) -> None:
        """Makes a cache that will never be given more than `longest` positions."""
        self._longest = longest
        self._room = self._room_beyond(prompt_length)
        #: The positions before those of the pass that is under way.
        self._length = 0
        self._length_on_device = torch.zeros(1, dtype=torch.int64, device=device)
        #: The calls so far in the pass that is under way. Every pass makes the same ones.
        self._calls = 0
        #: By call: [key or value, sample, group, position, channel].
        self._stored: dict[int, Tensor] = {}

    def attend(
        self,
        qkv: Tensor,
        heads: kernels.Heads,
        options: kernels.AttentionOptions,
        choice: KernelChoice,
    ) -> Tensor:
        """`kernels.self_attention` for the new positions, which also see the stored ones."""
        self._calls += 1
        if self._length == 0:
            inputs = kernels.split_heads(qkv, heads)
            key, value = (x.transpose(1, 2) for x in inputs[1:])
            self._stored[self._calls] = self._allocate(key)
            keys, values = self._stored[self._calls][:, :, :, : key.shape[2]]
            keys.copy_(key)
            values.copy_(value)
            return kernels.attend(inputs, options, choice)
        rotary, device = heads.rotary, qkv.device
        tables = kernels.rotary_tables(rotary, self._room, device) if rotary else (None, None)
        interleaved = rotary is not None and rotary.interleaved
        return kernels.backend(qkv).decode_attention(
            qkv, self._stored[self._calls], self._length_on_device, *tables, options, interleaved
        )

    def start_pass(self) -> None:
        self._calls = 0

    def advance(self, positions: int) -> None:
        """Moves past the positions of the pass that has just ended."""
        self._length += positions
        self._length_on_device += positions

    def reserve(self) -> int:
        """Grows if it is full. Returns the number of passes that it then has room for."""
        if self._length == self._room:
            self._room = self._room_beyond(self._length)
            for call, stored in self._stored.items():
                self._stored[call] = self._allocate(stored[0])
                self._stored[call][:, :, :, : self._length] = stored
        return min(self._room, self._longest) - self._length

    def _allocate(self, keys: Tensor) -> Tensor:
        samples, groups, _, channels = keys.shape
        return keys.new_empty(2, samples, groups, self._room, channels)

    def _room_beyond(self, length: int) -> int:
        wanted = length + max(_LEAST_GROWTH, length // 4)
        return round_up(min(wanted, self._longest), _ROOM_MULTIPLE)
