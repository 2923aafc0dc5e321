"""Finds a setting that would divide, for error messages."""

import math


def nearest_divisor(total: int, wish: int) -> int:
    """The divisor of `total` closest to `wish`; of two, the smaller."""
    small = [d for d in range(1, min(math.isqrt(total), 1 << 16) + 1) if total % d == 0]
    return min(small + [total // d for d in small], key=lambda d: (abs(d - wish), d))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
