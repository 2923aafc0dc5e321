"""What a start reads of the token files, and how many it keeps mapped."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

from megatron import _native
from megatron.config.errors import UserError
from megatron.data import dataset, mappings
from megatron.data.indexed import IndexedDataset, IndexedWriter
from megatron.data.tokenizer import NullTokenizer
from tests.data.helpers import open_data, read, write_source

DOCUMENTS = 20_000
UNSAMPLED = 34 + 4 * 2000  # a length that lies between the blocks that every start reads


@pytest.fixture
def scans(monkeypatch):
    done, scan = [], _native.packed_size
    monkeypatch.setattr(_native, "packed_size", lambda *arrays: done.append(1) or scan(*arrays))
    return done


@pytest.fixture
def settled(monkeypatch):
    monkeypatch.setattr(dataset, "_SETTLED_NS", -(10**9))


def write_large(prefix, swapped=False):
    lengths = np.resize([3, 5], DOCUMENTS)
    if swapped:
        lengths[2000:2002] = 5, 3
    with IndexedWriter(prefix, np.int32, overwrite=True) as writer:
        writer.add(np.arange(lengths.sum()), lengths)
        writer.commit()
    return prefix


def damage_keeping_size_and_time(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), b"\7", UNSAMPLED)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_files_are_scanned_once_for_all_starts(tmp_path, scans, settled):
    prefix = write_large(tmp_path / "web")
    first, second = (open_data(prefix, train=9, valid=9, split="9,1") for _ in range(2))
    assert len(scans) == 1
    assert second.history(3) == first.history(3)
    assert read(second.train, 0, 9) == read(first.train, 0, 9)


def test_later_start_knows_the_ids_without_reading_them(tmp_path, settled, monkeypatch):
    prefix = write_large(tmp_path / "web")
    open_data(prefix, train=9)
    with pytest.raises(UserError, match="holds token id"):
        open_data(prefix, train=9, tokenizer=NullTokenizer(100))
    monkeypatch.delattr(IndexedDataset, "probe")
    assert open_data(prefix, train=9).train


def test_scan_of_a_file_just_written_is_not_trusted_later(tmp_path, scans, monkeypatch):
    monkeypatch.setattr(dataset, "_SETTLED_NS", 10**12)
    prefix = write_large(tmp_path / "web")
    open_data(prefix, train=9), open_data(prefix, train=9)
    assert len(scans) == 2


def test_change_after_the_scan_is_noticed(tmp_path, settled):
    prefix = write_large(tmp_path / "web")
    history = open_data(prefix, train=9).history(3)
    summary = open_data(write_large(prefix, swapped=True), train=9, history=history).describe()
    assert "0 continued, 1 new, 1 dropped" in "".join(summary)
    damage_keeping_size_and_time(prefix.with_suffix(".idx"))
    with pytest.raises(UserError, match="offsets that do not follow"):
        open_data(prefix, train=9)


def test_damage_that_no_timestamp_shows_stops_the_sample(tmp_path, settled, monkeypatch):
    monkeypatch.setattr(dataset, "_stamps", lambda prefix: [(0, 0, 0)])
    prefix = write_large(tmp_path / "web")
    open_data(prefix, train=9)
    damage_keeping_size_and_time(prefix.with_suffix(".idx"))
    stream = open_data(prefix, train=9).train
    with pytest.raises(UserError, match="offsets that do not follow"):
        read(stream, 0, len(stream))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_more_sources_than_stay_mapped(tmp_path, monkeypatch):
    sources = [write_source(tmp_path, tag) for tag in range(12)]
    expected = read(open_data(*sources, train=100).train, 0, 100)
    before = Path("/proc/self/maps").read_text().count(str(tmp_path))
    monkeypatch.setattr(mappings, "_KEPT", 3)
    stream = open_data(*sources, train=100, data_cache_path=tmp_path / "cache").train
    assert read(stream, 0, 100) == expected
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) <= before + 6

    os.utime(sources[0].with_suffix(".idx"), (1, 1))
    for index in (tmp_path / "cache").iterdir():
        index.unlink()
    assert read(stream, 0, 100) == expected
    write_source(tmp_path, 0, [9, 9])
    with pytest.raises(UserError, match="source0 has changed since the run began"):
        read(stream, 0, 100)
