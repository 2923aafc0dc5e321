"""What a run asks of an attention kernel."""

from typing import NamedTuple

import torch

from megatron.kernels.attention import choice
from megatron.kernels.specs import Heads


class Problem(NamedTuple):
    """One rank's attention, in one kind of pass that a run makes."""

    device: torch.device
    dtype: torch.dtype
    heads: Heads
    samples: int
    positions: int
    #: Whether every micro-batch has that many samples and positions.
    is_fixed: bool = False
    has_backward: bool = True
    dropout: float = 0.0
    has_documents: bool = False
    has_alibi: bool = False
    window: int | None = None
    soft_cap: float | None = None
    #: This rank's place in a zig-zag of so many ranks. `positions` is still the whole sequence's.
    zigzag_rank: int = 0
    zigzag_ranks: int = 1

    @property
    def queries(self) -> int:
        """A sample's queries in one call of a kernel."""
        ranks = self.zigzag_ranks
        return self.positions if ranks == 1 else max(1, self.positions // (2 * ranks))

    @property
    def fixed_shape(self) -> tuple[int, int] | None:
        """The samples and queries of every call, if they never change and no window hides a key."""
        is_windowed = self.window and self.window < self.positions
        return (self.samples, self.queries) if self.is_fixed and not is_windowed else None

    @property
    def variant(self) -> choice.Variant:
        groups, sharing, channels, _ = self.heads
        masks = self.dropout > 0, self.has_documents, self.has_alibi
        repeats = torch.are_deterministic_algorithms_enabled()
        sizes = groups * sharing, groups, channels
        return choice.Variant(
            self.device, self.dtype, *sizes, *masks, repeats, self.window, bool(self.soft_cap)
        )
