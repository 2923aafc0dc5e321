"""The ways to stretch a rotary embedding over a longer context.

Pair i of a head's channels turns by base^(-2i / channels) at each position. A scaling divides each
pair's speed by a slowdown of its own. Most spare the fast pairs, which tell neighbours apart.
"""

import math

Slowdowns = tuple[float, ...]


def llama3_slowdowns(
    channels: int, base: float, factor: float, length: int, low: float, high: float
) -> Slowdowns:
    """Slows the pairs that turn under `low` times in `length`, and spares those over `high`."""
    turns = (length * base ** (-2 * pair / channels) / math.tau for pair in range(channels // 2))
    return tuple(_blend(factor, (high - each) / (high - low)) for each in turns)


def yarn_slowdowns(
    channels: int, base: float, factor: float, length: int, low: float, high: float, rounds: bool
) -> Slowdowns:
    """Peng et al. (2023). As Llama 3's, but the blend goes by a pair's number, not its turns."""
    first, last = (channels / 2 * math.log(length / (math.tau * n), base) for n in (high, low))
    if rounds:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, channels - 1)
    width = last - first or 0.001
    return tuple(_blend(factor, (pair - first) / width) for pair in range(channels // 2))


def yarn_gain(factor: float, mscale: float = 1, mscale_all_dim: float = 0) -> float:
    return (1 + 0.1 * mscale * math.log(factor)) / (1 + 0.1 * mscale_all_dim * math.log(factor))


def longrope_gain(factor: float, length: int) -> float:
    """Ding et al. (2024)."""
    return math.sqrt(1 + math.log(factor) / math.log(length))


def _blend(factor: float, share: float) -> float:
    """The slowdown of a speed of which that share is divided by `factor`."""
    share = min(max(share, 0), 1)
    return 1 / (1 - share + share / factor)
