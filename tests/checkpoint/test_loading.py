"""What a rank reads of a checkpoint: its own pages and slices, once each, and all checked."""

import io
import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from megatron import UserError
from megatron.checkpoint import slices, table
from megatron.checkpoint.load import Checkpoint
from megatron.checkpoint.manifest import TABLE, Damaged, Manifest
from megatron.checkpoint.save import save_checkpoint
from megatron.cli import main
from megatron.data.tokenizer import NullTokenizer
from megatron.parallel import boxes
from megatron.parallel.boxes import Box
from megatron.parallel.group import Group
from megatron.parallel.placement import Shard
from megatron.pretrained.inheritance import open_checkpoint
from tests.harness import ROOT, train

STORED = ROOT / "tests/checkpoint"
SHAPE = 12, 4
VALUES = torch.arange(48.0).view(SHAPE)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Four ranks of three rows each. A slice is one row, and a page two slices."""
    monkeypatch.setattr(boxes, "_ELEMENTS_A_BAND", 4)
    monkeypatch.setattr(table, "_SLICES_A_PAGE", 2)
    listings = []
    for rank in range(4):
        shard = Shard("w", SHAPE, Box((3 * rank, 0), (3, 4)), VALUES[3 * rank : 3 * rank + 3])
        entries = slices.write_slices(tmp_path, Group(rank, 4), [("weight", shard)])
        listings.append(table.Listing.of(entries))
    with (tmp_path / TABLE).open("wb") as file:
        manifest = Manifest({}, table.write_table(file, listings), 4)
    (tmp_path / "manifest.json").write_bytes(manifest.to_bytes())
    return tmp_path


def loaded(path, *wanted):
    shards = [Shard("w", SHAPE, box, torch.zeros(box.shape)) for box in wanted]
    Checkpoint(path).fill(("weight", each) for each in shards)
    return all(torch.equal(s.values, VALUES[s.box.within(Box.whole(SHAPE))]) for s in shards)


def watch(monkeypatch):
    """Counts how often each file is opened or examined, and each slice read."""
    touched, read, rows = Counter(), Counter(), slices.RankFile.rows
    for name in "open", "stat":

        def counted(path, *how, plain=getattr(Path, name), **options):  # noqa: B008
            touched[path.name] += 1
            return plain(path, *how, **options)

        monkeypatch.setattr(Path, name, counted)
    monkeypatch.setattr(slices.RankFile, "rows", lambda f, *k: read.update([k]) or rows(f, *k))
    return touched, read


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def test_a_rank_touches_only_its_files_and_reads_each_slice_once(saved, monkeypatch):
    touched, read = watch(monkeypatch)
    assert loaded(saved, Box((4, 0), (3, 1)), Box((4, 1), (3, 3)))
    needed = "manifest.json", TABLE, "rank_00001.safetensors", "rank_00002.safetensors"
    assert touched == dict.fromkeys(needed, 1)
    assert [(band.offset[0], count) for (*_, band), count in read.items()] == [
        (4, 1),
        (5, 1),
        (6, 1),
    ]


def test_reading_row_by_row_parses_each_header_once(saved, monkeypatch):
    checkpoint, parsed, loads, values = Checkpoint(saved), [], json.loads, torch.zeros(SHAPE)
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or loads(text))
    for row in [*range(12)] * 2:
        checkpoint.fill([("weight", Shard("w", SHAPE, Box((row, 0), (1, 4)), values[row, None]))])
    assert len(parsed) == 4 and torch.equal(values, VALUES)


@pytest.mark.parametrize(("limit", "opens"), [(1024, [1, 1, 1, 1, 1]), (6, [1, 1, 1, 3, 3])])
def test_an_export_keeps_as_many_files_open_as_it_may(saved, monkeypatch, limit, opens):
    checkpoint, values = Checkpoint(saved), torch.zeros(SHAPE)
    monkeypatch.setattr("resource.getrlimit", lambda _: (limit, limit))
    touched, _ = watch(monkeypatch)
    with checkpoint.kept_open():
        for row in range(12):
            shard = Shard("w", SHAPE, Box((row, 0), (1, 4)), values[row, None])
            checkpoint.fill([("weight", shard)])
    assert list(touched.values()) == opens and torch.equal(values, VALUES)


def test_convert_opens_each_file_once(tmp_path, monkeypatch):
    touched, _ = watch(monkeypatch)
    main(f"convert --load {STORED}/format_2 --to-hf {tmp_path}/out".split())
    assert touched[TABLE] == touched["rank_00000.safetensors"] == 1


def test_rows_of_a_large_slice_of_format_1_are_read_from_their_place(monkeypatch):
    name, source = "embedding.words", open_checkpoint(STORED / "format_1")
    whole = source.read(name, Box.whole(source.shapes[name]))
    monkeypatch.setattr(boxes, "_ELEMENTS_A_BAND", 8)
    source = open_checkpoint(STORED / "format_1")
    for row, expected in enumerate(whole):
        assert torch.equal(source.read(name, Box((row, 1), (1, 3)))[0], expected[1:])


def test_a_pretrained_model_is_read_in_one_pass_too(monkeypatch):
    source = open_checkpoint(STORED / "format_1")
    shards = [Shard(n, s, Box.whole(s), torch.zeros(s)) for n, s in source.shapes.items()]
    touched, read = watch(monkeypatch)
    source.fill((("weight", each) for each in shards), lambda: None)
    assert list(touched.values()) == [1] * 4 and set(read.values()) == {1}


@pytest.mark.parametrize(
    ("name", "position"),
    [(TABLE, -1), *(("rank_00003.safetensors", at) for at in (-1, 0, 7, 8, 50))],
)
def test_damage_is_found_by_those_who_read_it(saved, name, position):
    flip(saved / name, position)
    assert loaded(saved, Box((0, 0), (9, 4)))
    for attempt in lambda: loaded(saved, Box((9, 0), (3, 1))), Checkpoint(saved).check_values:
        with pytest.raises(Damaged, match=f"{name} is damaged"):
            attempt()


@pytest.mark.slow
def test_no_flipped_bit_of_a_file_gives_wrong_values(saved):
    path, found = saved / "rank_00003.safetensors", 0
    for position in range(path.stat().st_size):
        flip(path, position)
        try:
            assert loaded(saved, Box((9, 0), (3, 4)))
        except Damaged:
            found += 1
        flip(path, position)
    assert found > 200


def test_the_files_are_plain_safetensors(saved):
    stored = load_file(saved / "rank_00001.safetensors")
    assert torch.equal(torch.cat([stored[f"weight/w@{row},0"] for row in (3, 4, 5)]), VALUES[3:6])


def test_a_save_that_lacks_a_ranks_file_does_not_appear(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.data.nodes._LONGEST_LAG", 0)
    with pytest.raises(UserError, match="rank 0 does not see rank 1's"):
        save_checkpoint(tmp_path / "iter_0000001", [], {}, NullTokenizer(2), Group(0, 2))
    assert not list(tmp_path.iterdir())


@settings(max_examples=40)
@given(shape=st.lists(st.integers(1, 5), max_size=3).map(tuple), data=st.data())
def test_the_pages_give_just_the_slices_that_overlap(shape, data):
    def some_box():
        offset = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
        sizes = (
            data.draw(st.integers(1, size - at)) for size, at in zip(shape, offset, strict=True)
        )
        return Box(offset, tuple(sizes))

    stored, box = [table.Slice(rank, some_box(), 7 * rank) for rank in range(7)], some_box()
    listings, file = [table.Listing.of([("w", shape, "weight", s)]) for s in stored], io.BytesIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "_SLICES_A_PAGE", 2)
        pages = table.write_table(file, listings)["w"].kinds["weight"]
    read = (file.getvalue()[p.position :][: p.size] for p in pages if p.may_overlap(box))
    found = sorted(each for page in read for each in table.slices_in(page, box))
    assert found == [each for each in stored if each.box.overlap(box).volume]


def test_the_second_format_resumes_with_the_loss_that_it_led_to():
    """tests/checkpoint/format_2 is the run of format_1 a step later. Never make it anew."""
    first = STORED / "format_1"
    flags = (first / "flags.txt").read_text().replace("FOLDER", str(first))
    expected = json.loads((first / "losses.json").read_text())
    assert Checkpoint(STORED / "format_2/iter_0000004").manifest.table is None
    assert train(flags, f"--load {STORED}/format_2").losses == pytest.approx(expected[1:], rel=1e-5)
