"""The keys and values of the positions that generation has passed."""

from torch import Tensor

from megatron import kernels
from megatron.config.divisors import round_up
from megatron.kernels.attention.choice import Backend

_GROWTH = 128


class KVCache:
    """Of one batch, for the layers of one rank."""

    def __init__(self) -> None:
        #: The positions before those of the pass that is under way.
        self.length = 0
        #: By layer: [key or value, sample, group, position, channel].
        self._stored: dict[str, Tensor] = {}

    def attend(
        self,
        layer: str,
        qkv: Tensor,
        heads: kernels.Heads,
        scores: kernels.Scores,
        backend: Backend,
    ) -> Tensor:
        """`kernels.self_attention` for the new positions, which also see the stored ones."""
        query, key, value = kernels.split_heads(qkv, heads, self.length)
        return kernels.attend((query, *self.extend(layer, key, value)), scores, backend)

    def room_for(self, positions: int) -> int:
        return round_up(self.length + positions, _GROWTH)

    def extend(self, layer: str, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the new [sample, position, group, channel], and gives all so far."""
        samples, positions, groups, channels = key.shape
        start, end = self.length, self.length + positions
        stored = self._stored.get(layer)
        if stored is None or stored.shape[3] < end:
            larger = key.new_empty(2, samples, groups, self.room_for(positions), channels)
            if stored is not None:
                larger[:, :, :, :start] = stored[:, :, :, :start]
            stored = self._stored[layer] = larger
        keys, values = stored[:, :, :, :end].transpose(2, 3)
        keys[:, start:], values[:, start:] = key, value
        return keys, values
