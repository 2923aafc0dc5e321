import errno
import fcntl
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from megatron.data import cache
from megatron.data.cache import IndexCache
from tests.data import oracle
from tests.data.helpers import (
    SEED,
    SEQ_LENGTH,
    documents_of,
    open_data,
    read,
    start_python,
    write_source,
)

TARGET = 50


@pytest.fixture
def prefix(tmp_path):
    return write_source(tmp_path / "data", 0)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def start(prefix, folder):
    """Check that the samples are right, and return the summary's line about indexes."""
    corpus = open_data(prefix, train=TARGET, data_cache_path=folder)
    expected = oracle.samples(documents_of(prefix), TARGET, SEQ_LENGTH, SEED)
    assert read(corpus.train, 0, len(corpus.train)) == expected
    return corpus.describe()[-1]


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def test_index_built_ahead_is_reused(prefix, folder):
    """Pitfall: start-up time-out."""
    assert start(prefix, folder) == f"indexes: 1 built, 0 reused, in {folder}"
    assert start(prefix, folder) == f"indexes: 0 built, 1 reused, in {folder}"


def test_node_local_folders_each_get_their_own(prefix, folder):
    """Pitfall: cache race."""
    assert "1 built" in start(prefix, folder / "node0")
    assert "1 built" in start(prefix, folder / "node1")


@pytest.mark.parametrize("change", [{"seed": 1}, {"seq_length": 5}, {"train": 90}])
def test_other_settings_get_another_index(prefix, folder, change):
    start(prefix, folder)
    corpus = open_data(prefix, **{"train": TARGET, "data_cache_path": folder} | change)
    assert "1 built, 0 reused" in corpus.describe()[-1]


def test_other_documents_of_the_same_sizes_get_another_index(prefix, folder):
    corpus = open_data(prefix, split="1,1", train=20, valid=20, data_cache_path=folder)
    assert "2 built, 0 reused" in corpus.describe()[-1]


def test_corpus_rewritten_in_place_gets_another_index(prefix, folder):
    """Pitfall: cache race. The new files even have the sizes of the old."""
    start(prefix, folder)
    write_source(prefix.parent, 0, (9, 3, 1, 14, 6) * 8)
    assert "1 built" in start(prefix, folder)


def test_index_cut_short_is_built_again(prefix, folder):
    start(prefix, folder)
    (index,) = folder.iterdir()
    index.write_bytes(index.read_bytes()[:-4])
    assert "1 built" in start(prefix, folder)
    assert "1 reused" in start(prefix, folder)


def test_builder_killed_while_writing_leaves_nothing_that_is_used(prefix, folder):
    """Pitfall: cache race."""
    script = f"""
import pathlib, time
from megatron.data import cache
from tests.data.helpers import open_data

def stall(file):
    print("writing", flush=True)
    time.sleep(600)

cache.flush_to_disk = stall
open_data({str(prefix)!r}, train={TARGET}, data_cache_path=pathlib.Path({str(folder)!r}))
"""
    with start_python("-c", script, stdout=subprocess.PIPE) as builder:
        stage = builder.stdout.readline()
        builder.kill()
    assert stage == "writing\n"
    assert "1 built" in start(prefix, folder)
    assert [path.suffix for path in folder.iterdir()] == [".index"]


def test_second_job_waits_for_a_slow_builder(folder, monkeypatch):
    """Pitfall: cache race; start-up time-out. The wait is on a file, so no collective limits it."""
    first, second = IndexCache(folder), IndexCache(folder)
    building, waiting, lock = threading.Event(), threading.Event(), cache.lock

    def announce(file, wait):
        if building.is_set():
            waiting.set()
        return lock(file, wait=wait)

    def build():
        building.set()
        waiting.wait()
        return np.arange(8, dtype=np.uint8)

    monkeypatch.setattr(cache, "lock", announce)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(first.fetch, "test", "key", 8, build)
        building.wait()
        assert second.fetch("test", "key", 8, build).tolist() == list(range(8))
    assert slow.result().tolist() == list(range(8))
    assert (first.built, second.built, second.reused) == (1, 0, 1)


def test_two_jobs_build_at_once_where_there_are_no_locks(prefix, folder, monkeypatch):
    """Pitfall: cache race."""
    both_writing = threading.Barrier(2)
    monkeypatch.setattr(fcntl, "fcntl", failing(errno.ENOLCK))
    monkeypatch.setattr(cache, "flush_to_disk", lambda file: both_writing.wait())
    with ThreadPoolExecutor() as pool:
        lines = list(pool.map(start, [prefix] * 2, [folder] * 2))
    assert lines == [f"indexes: 1 built, 0 reused, in {folder}"] * 2
    assert "1 reused" in start(prefix, folder)


def test_nothing_is_written_beside_the_data(prefix, tmp_path, monkeypatch):
    """Pitfall: filesystem assumption."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    paths = [prefix.parent, *prefix.parent.iterdir()]
    before = [path.stat().st_mtime_ns for path in paths]
    prefix.parent.chmod(0o555)
    assert start(prefix, None).endswith(f"in {tmp_path}/home/megatron/indexes")
    assert [path.stat().st_mtime_ns for path in paths] == before
    prefix.parent.chmod(0o755)


def test_read_only_cache_serves_what_it_has_and_keeps_the_rest_in_memory(
    prefix, folder, monkeypatch
):
    """Pitfall: filesystem assumption."""
    start(prefix, folder)
    other = write_source(prefix.parent, 1)
    monkeypatch.setattr(Path, "mkdir", failing(errno.EROFS))
    assert "1 reused" in start(prefix, folder)
    assert "kept in memory and built at every start (Read-only file" in start(other, folder)


def test_full_disk_costs_only_the_caching(prefix, folder, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    assert "No space left on device). Set --data-cache-path" in start(prefix, folder)
    assert not list(folder.iterdir())


def test_ranks_build_different_indexes_at_once(folder):
    """Each build goes on only once the other rank is in one too."""
    ranks, both_building = [IndexCache(folder), IndexCache(folder)], threading.Barrier(2)

    def build():
        both_building.wait(30)
        return np.arange(8, dtype=np.uint8)

    for rank in ranks:
        for key in range(6):
            rank.plan("test", key, 8, build)
    with ThreadPoolExecutor() as pool:
        list(pool.map(IndexCache.fill, ranks))
    assert [(rank.built, rank.reused) for rank in ranks] == [(3, 3), (3, 3)]


def test_cold_build_never_lists_the_folder(prefix, folder, monkeypatch):
    monkeypatch.setattr(Path, "glob", failing(errno.EIO))
    assert "1 built" in start(prefix, folder)
