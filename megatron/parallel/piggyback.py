"""Numbers from the host that travel in a step's reduction, and so need no message of their own."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

#: Gives a rank's terms, each by its place. They are zero elsewhere.
Terms = Callable[[], Mapping[int, float]]


class Piggyback:
    """What the training loop adds to the optimizer's sum over all ranks."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._terms: Terms | None = None
        self._staged: Tensor | None = None
        #: The sums of the last reduction in the last `carrying` block. Empty if it had none.
        self.sums: list[float] = []

    @contextlib.contextmanager
    def carrying(self, length: int, terms: Terms) -> Iterator[None]:
        """Meanwhile each reduction asks for the terms as late as it can."""
        if self._staged is None or len(self._staged) != length:
            # From pinned memory, the copy does not wait for the device.
            is_pinned = self._device.type == "cuda"
            self._staged = torch.empty(length, dtype=torch.float64, pin_memory=is_pinned)
        self._terms, self.sums = terms, []
        try:
            yield
        finally:
            self._terms = None

    def reduce(self, reduce: Callable[[Tensor], list[float]], own: Tensor) -> list[float]:
        """Calls `reduce` on `own` and the terms together, and returns the sums of `own`."""
        if self._terms is None or self._staged is None:
            return reduce(own)
        staged = self._staged.numpy()
        staged.fill(0)
        for place, term in self._terms().items():
            staged[place] = term
        sums = reduce(torch.cat([own, self._staged.to(self._device, non_blocking=True)]))
        self.sums = sums[len(own) :]
        return sums[: len(own)]
