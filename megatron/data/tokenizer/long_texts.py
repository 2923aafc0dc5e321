"""Encodes a long text in overlapping windows, since the libraries need 100 bytes a character.

A window's first and last tokens may differ from those that the whole text has there. So two
windows are joined in the middle of their overlap, and only if both have the same tokens around it.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from megatron.config.errors import UserError

#: A text of up to so many characters is encoded at once.
WINDOW = 1 << 18
_WIDEST_WINDOW = 1 << 21
_OVERLAP = 1 << 11
#: Starts to try for a window. In a run of one character, only a token's own start will do.
_SHIFTS = 256

Ids = NDArray[np.integer]
Encode = Callable[[str], Ids]


def encode_in_windows(encode: Encode, text: str) -> Ids:
    """The ids that `encode(text)` would give. `encode` must add no tokens of its own."""
    parts = []
    start, width, skipped = 0, WINDOW, 0
    ids = encode(text[:width])
    while start + width < len(text):
        if seam := _find_seam(encode, text, start + width, ids):
            start, shared, following_skipped, following = seam
            parts.append(ids[skipped:-shared].astype(np.int32))
            ids, width, skipped = following, WINDOW, following_skipped
        elif (width := 2 * width) <= _WIDEST_WINDOW:
            ids = encode(text[start : start + width])
        else:
            raise UserError(
                f"the tokenizer finds no break in {_WIDEST_WINDOW:,} characters of a text. "
                "Split that text."
            )
    return np.concatenate([*parts, ids[skipped:].astype(np.int32)])


def _find_seam(encode: Encode, text: str, end: int, ids: Ids) -> tuple[int, int, int, Ids] | None:
    """The next window as (start, ids to drop from this one, ids to drop from it, its ids)."""
    for start in range(end - _OVERLAP, end - _OVERLAP + _SHIFTS):
        overlap = encode(text[start:end])
        half, quarter = len(overlap) // 2, len(overlap) // 4
        if quarter and np.array_equal(ids[-half - quarter :], overlap[-half - quarter :]):
            following = encode(text[start : start + WINDOW])
            agrees = np.array_equal(following[: len(overlap) - quarter], overlap[:-quarter])
            return (start, half, len(overlap) - half, following) if agrees else None
    return None
