"""What a checkpoint's manifest, table and loading cost single ranks, for Llama 70B under ZeRO.

    python -m benchmarks.scale.manifest

The slices are those of the real job, cut as its buckets are. Rank 0 gathers their records over Gloo
from its children in the tree, which are processes that hold those of all the ranks below them. The
files of all ranks but one are empty. That one's is whole, and is loaded.
"""

import dataclasses
import itertools
import math
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from megatron.checkpoint.load import Checkpoint
from megatron.checkpoint.manifest import MANIFEST, TABLE, Manifest, rank_file
from megatron.checkpoint.slices import write_slices
from megatron.checkpoint.table import Listing, Slice, drained, write_table
from megatron.config.divisors import round_up
from megatron.parallel.boxes import Box, Shape
from megatron.parallel.gloo import connect_on_demand
from megatron.parallel.group import Group
from megatron.parallel.placement import Shard
from megatron.parallel.tree import Tree

HIDDEN, MLP, WORDS, LAYERS = 8192, 28672, 128256, 80
KINDS = "weight", "exp_avg", "exp_avg_sq"
BLOCK = {
    "attention.qkv": (HIDDEN + 2048, HIDDEN),
    "attention.out": (HIDDEN, HIDDEN),
    "mlp.up": (2 * MLP, HIDDEN),
    "mlp.down": (HIDDEN, MLP),
}
BUCKETS: list[dict[str, Shape]] = [
    {f"norms.{number}.weight": (HIDDEN,) for number in range(2 * LAYERS + 1)},
    {"embedding.words": (WORDS, HIDDEN)},
    *({f"blocks.{n}.{name}.weight": s for name, s in BLOCK.items()} for n in range(LAYERS)),
    {"head.words": (WORDS, HIDDEN)},
]


def boxes_of(rank: int, ranks: int) -> Iterator[tuple[str, Shape, Box]]:
    for bucket in BUCKETS:
        *offsets, length = itertools.accumulate(map(math.prod, bucket.values()), initial=0)
        share = round_up(length, 64 * ranks) // ranks
        for (name, shape), offset in zip(bucket.items(), offsets, strict=True):
            start, stop = rank * share - offset, min(math.prod(shape), (rank + 1) * share - offset)
            if stop > max(start, 0):
                yield from ((name, shape, b) for b in Box.whole(shape).cut(max(start, 0), stop))


def listing_of(rank: int, ranks: int) -> Listing:
    bands = [(n, s, band) for n, s, box in boxes_of(rank, ranks) for band in box.bands()]
    return Listing.of((n, s, kind, Slice(rank, box, 0)) for kind in KINDS for n, s, box in bands)


def cost(work: Callable[[], object]) -> str:
    start = time.process_time()
    work()
    seconds = time.process_time() - start
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return f"{seconds:.2f} CPU s, peak {peak / 1e6:.0f} MB"


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


def joined(rank: int, ranks: int, folder: Path) -> Tree:
    store = dist.FileStore(str(folder / "store"))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    assert dist.group.WORLD
    return Tree(rank, ranks, dist.group.WORLD)


def play_child(rank: int, listings: list[Listing], folder: Path) -> None:
    tree, below = joined(rank, len(listings), folder), [rank]
    for each in below:
        below += dataclasses.replace(tree, rank=each)._children
    message = pickle.dumps({each: pickle.dumps(listings[each]) for each in below})
    for _ in range(2):  # `cost` saves twice.
        tree._send(message, 0)


def play_first(listings: list[Listing], folder: Path) -> None:
    tree = joined(0, len(listings), folder)

    def save() -> None:
        with (folder / TABLE).open("wb") as table:
            tensors = write_table(table, drained(tree.gather(listings[0])))
        (folder / MANIFEST).write_bytes(Manifest({}, tensors, tree.size).to_bytes())

    size = sum(len(each.contents) + len(each.records) for each in listings) / 1e6
    print(f"  rank 0 gathers and merges {size:.1f} MB in {cost(save)}", flush=True)


def play(ranks: int, folder: Path, opened: list[str]) -> None:
    rank, listings = ranks // 2, [listing_of(each, ranks) for each in range(ranks)]
    for each in range(ranks):
        rank_file(folder, each).touch()
    # On few ranks a whole share would not fit in memory, so only its first 256 MB is loaded.
    boxes = [(n, s, band) for n, s, box in boxes_of(rank, ranks) for band in box.bands()]
    sizes = itertools.accumulate(4 * len(KINDS) * box.volume for *_, box in boxes)
    boxes = [each for each, size in zip(boxes, sizes, strict=True) if size < 256e6]
    shards = [(k, Shard(n, s, box, torch.ones(box.shape))) for k in KINDS for n, s, box in boxes]
    listings[rank] = Listing.of(write_slices(folder, Group(rank, ranks), shards))
    print(f"DP {ranks:,}", flush=True)
    process = multiprocessing.get_context("fork").Process
    first = process(target=play_first, args=(listings, folder))
    children = [process(target=play_child, args=(each, listings, folder)) for each in range(1, 5)]
    for started in first, *children:
        started.start()
    first.join()
    assert first.exitcode == 0
    manifest, table = ((folder / name).stat().st_size / 1e6 for name in (MANIFEST, TABLE))
    print(f"  manifest {manifest:.2f} MB, table {table:.1f} MB")
    print(f"  a rank opens it in {cost(lambda: Checkpoint(folder))}")
    values, before = sum(shard.values.nbytes for _, shard in shards), bytes_read()
    opened.clear()
    Checkpoint(folder).fill(shards)
    files, read = sum(path.startswith(str(folder)) for path in opened), bytes_read() - before
    print(f"  for {len(shards):,} slices of {values / 1e6:.0f} MB in all,", end=" ")
    print(f"it opens {files} files and reads {read / 1e6:.0f} MB")
    print(f"  opening, loading and checking take {cost(lambda: Checkpoint(folder).fill(shards))}")


def main() -> None:
    opened: list[str] = []
    sys.addaudithook(lambda event, args: opened.append(str(args[0])) if event == "open" else None)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    connect_on_demand()
    for ranks in 41, 410, 4096:
        with tempfile.TemporaryDirectory() as folder:
            play(ranks, Path(folder), opened)


if __name__ == "__main__":
    main()
