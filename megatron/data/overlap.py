"""Checks that the inputs of a merge hold each part of a corpus exactly once."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cmp_to_key
from itertools import pairwise
from pathlib import Path

import numpy as np

from megatron.config.errors import UserError
from megatron.data.indexed import IndexedDataset

_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=_[^/]*_document$)")
_TOKENS_AT_ONCE = 1 << 14


def require_all_shards(datasets: Sequence[IndexedDataset]) -> None:
    """Refuse a set of shards with one missing, stale or repeated, as after a failed task."""
    jobs: dict[tuple[str, int], dict[int, Path]] = defaultdict(dict)
    for dataset in datasets:
        if shard := dataset.metadata.get("shard"):
            found = jobs[shard["job"], shard["total"]]
            if shard["number"] in found:
                raise UserError(
                    f"{found[shard['number']]} and {dataset.prefix} are the same shard. Name each "
                    "once with --datasets, and merge one key at a time."
                )
            found[shard["number"]] = dataset.prefix
    totals: dict[str, int] = {}
    for (job, total), found in jobs.items():
        # The job's id changes with its input, but its shards' names do not.
        for series in job, _series(min(found.values())):
            if totals.setdefault(series, total) != total:
                raise UserError(
                    f"the same input is here in {totals[series]} shards and in {total}, as "
                    f"{min(found.values())}. Merge one of the two sets."
                )
    for (_, total), found in jobs.items():
        if missing := [str(number) for number in range(total) if number not in found]:
            raise UserError(
                f"{len(missing)} of the {total} shards that go with {min(found.values())} are "
                f"missing, or come from other input or settings: {', '.join(missing[:10])}"
                f"{', ...' * (len(missing) > 10)}. Run the array again with --overwrite; it skips "
                "finished shards."
            )


def require_distinct(datasets: Sequence[IndexedDataset], named: Collection[Path]) -> None:
    """Refuse a corpus that a folder or a glob finds twice. What is `named` may repeat.

    Shards, a serial run, a copy and an earlier merge of one corpus all start alike.
    """
    whole = {_series(d.prefix): d for d in datasets if not _SHARD.search(str(d.prefix))}
    twins = [
        (whole[series], each)
        for each in datasets
        if whole.get(series := _series(each.prefix), each) is not each and _job(each)
    ]
    # In this order a dataset comes just before those that start with it.
    ordered = sorted((d for d in datasets if len(d.tokens)), key=cmp_to_key(_compare))
    twins += [
        (short, long)
        for short, long in pairwise(ordered)
        if (_job(short) is None or _job(short) != _job(long))
        and np.array_equal(short.lengths, long.lengths[: len(short)])
        and not _first_difference(short, long)
    ]
    for one, other in twins:
        if one.prefix not in named or other.prefix not in named:
            raise UserError(
                f"{one.prefix} and {other.prefix} hold the same corpus, which a merge would "
                "double. Move one away, or give --datasets the prefix of each that you mean."
            )


def _series(prefix: Path) -> str:
    """The prefix that a shard would have had without --shard."""
    return _SHARD.sub("", str(prefix.absolute()))


def _job(dataset: IndexedDataset) -> str | None:
    job: str | None = dataset.metadata.get("shard", {}).get("job")
    return job


def _compare(one: IndexedDataset, other: IndexedDataset) -> int:
    return _first_difference(one, other) or len(one.tokens) - len(other.tokens)


def _first_difference(one: IndexedDataset, other: IndexedDataset) -> int:
    """The difference of the first tokens that differ, or 0 if one starts with the other."""
    length = min(len(one.tokens), len(other.tokens))
    for start in range(0, length, _TOKENS_AT_ONCE):
        part = slice(start, min(length, start + _TOKENS_AT_ONCE))
        if len(places := np.flatnonzero(one.tokens[part] != other.tokens[part])):
            return int(one.tokens[start + places[0]]) - int(other.tokens[start + places[0]])
    return 0
