"""A bound on the files that a run has mapped. Linux allows a process 65,530 mappings."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Mapped = TypeVar("Mapped")
_KEPT = 8192  # A dataset counts as one, and has two.


class Mappings:
    """The mapped files that were used last. Threads that race at worst map one twice."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Hashable, Any] = OrderedDict()

    def get(self, key: Hashable, map_anew: Callable[[], Mapped]) -> Mapped:
        mapped: Mapped | None = self._kept.pop(key, None)
        if mapped is None:
            mapped = map_anew()
        self._kept[key] = mapped
        if len(self._kept) > _KEPT:
            self._kept.popitem(last=False)
        return mapped
