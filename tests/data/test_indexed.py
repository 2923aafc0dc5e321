import json
import os
import struct
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.config.errors import UserError
from megatron.data import indexed
from megatron.data.indexed import IndexedDataset, IndexedWriter, write_dataset
from tests.data.helpers import documents_of, open_data

CODES = {"B": 1, "b": 2, "h": 3, "i": 4, "q": 5, "H": 8}
DOCUMENTS = [[1, 2, 3], [4], [5, 6]]


def megatron_index(lengths, letter, ends=None):
    """The bytes of a .idx file, from the format's description."""
    count = len(lengths)
    ends = [0, *(ends or range(1, count + 1))]
    offsets = [struct.calcsize(letter) * start for start in accumulate(lengths, initial=0)][:-1]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[letter], count, len(ends))
    return header + struct.pack(f"<{count}i{count}q{len(ends)}q", *lengths, *offsets, *ends)


@pytest.fixture
def prefix(tmp_path):
    write_dataset(tmp_path / "data", DOCUMENTS)
    return tmp_path / "data"


@given(st.lists(st.lists(st.integers(0, 127), max_size=9), max_size=12), st.sampled_from([*CODES]))
def test_writer_gives_megatrons_bytes_and_reader_the_documents(tmp_path_factory, documents, letter):
    prefix = tmp_path_factory.mktemp("written") / "v1.5"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexed, "_CHUNK", 5)
        write_dataset(prefix, documents, letter)
    tokens = [token for document in documents for token in document]
    data, index = (prefix.with_name(f"v1.5.{ending}").read_bytes() for ending in ("bin", "idx"))
    assert data == struct.pack(f"<{len(tokens)}{letter}", *tokens)
    assert index == megatron_index(list(map(len, documents)), letter)
    assert documents_of(prefix) == documents


def test_copying_a_dataset_keeps_documents_of_several_sentences(prefix, tmp_path):
    prefix.with_suffix(".idx").write_bytes(megatron_index([3, 1, 2], "H", ends=[2, 3]))
    with IndexedWriter(tmp_path / "twice", np.uint16) as writer:
        writer.add_dataset(IndexedDataset(prefix))
        writer.add_dataset(IndexedDataset(prefix))
        writer.commit()
    expected = megatron_index([3, 1, 2] * 2, "H", ends=[2, 3, 5, 6])
    assert (tmp_path / "twice.idx").read_bytes() == expected


def test_ten_gibibytes_of_tokens(tmp_path):
    """Pitfall: integer width. The writer's offsets are those of a merge."""
    prefix, lengths = tmp_path / "huge", [2**30, 2**30 + 7, 2**31 - 1, 5, 2**30]
    with IndexedWriter(prefix, np.uint16) as writer:
        for part in (lengths[:2], lengths[2:]):
            writer.add(np.empty(0, np.uint16), np.array(part, np.int32))
        writer.commit()
    assert prefix.with_suffix(".idx").read_bytes() == megatron_index(lengths, "H")

    with prefix.with_suffix(".bin").open("r+b") as sparse:
        for marker, start in enumerate(accumulate(lengths[:-1], initial=0), 1):
            os.pwrite(sparse.fileno(), struct.pack("<H", marker), 2 * start)
        sparse.truncate(2 * sum(lengths))
    dataset = IndexedDataset(prefix)
    assert [dataset[number][0] for number in range(5)] == [1, 2, 3, 4, 5]
    assert [len(dataset[number]) for number in range(5)] == lengths

    seq_length = 2**16
    stream = open_data(prefix, train=1, seq_length=seq_length).train
    assert stream.sources[0].tokens == sum(lengths)
    (index,) = stream.sources[0].indexes
    order = index.document_order.tolist()
    starts = accumulate((lengths[document] for document in order), initial=0)
    for document, start in zip(order, starts, strict=False):
        cut, column = divmod(start, seq_length)
        if cut < len(index):
            assert stream.read(np.flatnonzero(index.shuffle == cut))[0, column] == document + 1


def replace_at(offset, new):
    return lambda content: content[:offset] + new + content[offset + len(new) :]


@pytest.mark.parametrize(
    ("ending", "damage", "message"),
    [
        (".idx", lambda content: b"", "not a Megatron index"),
        (".idx", lambda content: content[:-1], "has 101 bytes, but its header implies 102"),
        (".idx", replace_at(0, b"TNTIDX\0\0"), "old lazy format"),
        (".idx", replace_at(9, b"\2"), "version 2"),
        (".idx", replace_at(17, b"\7"), "dtype code 7"),
        (".idx", replace_at(18, b"\xff" * 8), "its header implies"),
        (".idx", replace_at(34, b"\xff" * 4), "offsets that do not follow"),
        (".idx", replace_at(54, b"\7"), "offsets that do not follow"),
        (".bin", lambda content: content[:-2], "has 10 bytes, but its .idx describes 12"),
        (".bin", lambda content: content * 2, "has 24 bytes"),
    ],
)
def test_damage_is_named(prefix, ending, damage, message):
    path = prefix.with_suffix(ending)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"data{ending} .*{message}"):
        IndexedDataset(prefix)


def test_multimodal_index_is_read(prefix):
    with prefix.with_suffix(".idx").open("ab") as index:
        index.write(bytes(len(DOCUMENTS)))
    assert documents_of(prefix) == DOCUMENTS


@pytest.mark.parametrize("ending", [".bin", ".idx"])
def test_either_file_stands_for_its_prefix(prefix, ending):
    assert documents_of(prefix.with_suffix(ending)) == DOCUMENTS


def test_output_prefix_taken_for_the_data_prefix_gets_a_suggestion(tmp_path):
    write_dataset(tmp_path / "web_text_document", DOCUMENTS)
    with pytest.raises(UserError, match=r"web\.idx: No such file.*mean .*web_text_document\?"):
        IndexedDataset(tmp_path / "web")


def test_open_datasets_hold_no_file_descriptors(prefix):
    def lowest_free_descriptor():
        with prefix.with_suffix(".idx").open() as file:
            return file.fileno()

    before = lowest_free_descriptor()
    dataset = IndexedDataset(prefix)
    assert lowest_free_descriptor() == before
    assert dataset[2].tolist() == DOCUMENTS[2]


def test_unfinished_writer_leaves_the_old_dataset_and_nothing_else(prefix):
    before = set(prefix.parent.iterdir())
    with IndexedWriter(prefix, np.uint16) as writer:
        writer.add(np.arange(4), [4])
    assert documents_of(prefix) == DOCUMENTS
    assert set(prefix.parent.iterdir()) == before


def test_second_writer_is_refused_without_harming_the_first(prefix):
    with IndexedWriter(prefix, np.uint16, overwrite=True) as writer:
        writer.add(np.arange(4), [4])
        with pytest.raises(UserError, match="another job is writing"):
            write_dataset(prefix, DOCUMENTS)
        writer.commit()
    assert documents_of(prefix) == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    "rewrite", [lambda ours: ours | {"tokens": 99}, lambda _: {"version": "1.0", "tokenizer": "x"}]
)
def test_metadata_of_other_data_or_another_tool_is_ignored(prefix, rewrite):
    path = prefix.with_suffix(".meta.json")
    assert IndexedDataset(prefix).metadata
    path.write_text(json.dumps(rewrite(json.loads(path.read_text()))))
    assert IndexedDataset(prefix).metadata == {}
