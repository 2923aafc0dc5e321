"""Counts and lists in messages."""

import itertools
from collections.abc import Iterable, Sequence

_MOST_NAMED_RUNS = 12


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str]) -> str:
    """Names in words, as in `a, b, c and 4 more`."""
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks in words, as in `rank 3` or `ranks 0-7, 12`."""
    ordered, runs = sorted(ranks), []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        first, *rest = (rank for _, rank in pairs)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(runs) > _MOST_NAMED_RUNS:
        runs[_MOST_NAMED_RUNS:] = [f"... ({len(ordered)} in all)"]
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(runs)}"
