"""Reading raw corpora: files as people save them, bad records, and shards."""

import gzip
import io
import json
import re
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from megatron.config.errors import UserError
from megatron.config.preprocess import InputConfig, InputPart
from megatron.data.text import chunks
from megatron.data.text.documents import DocumentParser
from megatron.data.text.inputs import find_inputs, take_shard
from tests.data.helpers import write_jsonl

TEXTS = ["first\r\nline", "Café 中文 😀", "a\u2028b\x85c\x0cd", " \ufeffspaces "]
LINES = [json.dumps({"id": 1, "text": text}, ensure_ascii=False).encode() for text in TEXTS]
CLEAN = b"".join(line + b"\n" for line in LINES)
BOM = "\ufeff".encode()


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    """Records then straddle chunks, as they do in large files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_BYTES", 48)
        yield


def read_texts(*paths, shard=None, **flags):
    """What one reader finds. Workers that read for themselves must find, or refuse, the same."""
    config = InputConfig(input=tuple(map(str, paths)), **flags)
    files, parser = find_inputs(config), DocumentParser(config)
    files = list(take_shard(files, shard)) if shard else files

    def read(batches):
        found = [texts for batch in batches for chunk in batch for _, texts in parser.parse(chunk)]
        return [text for texts in found for text in texts]

    planned = map(chunks.read_planned, chunks.plan_batches(files, config.json_keys))
    try:
        texts = read(chunks.read_batches(files, config.json_keys))
    except UserError as error:
        with pytest.raises(UserError, match=re.escape(str(error))):
            read(planned)
        raise
    assert read(planned) == texts
    return texts


def saved(path, content):
    path.write_bytes(content)
    return path


VARIANTS = {
    "clean.jsonl": CLEAN,
    "bom.jsonl": BOM + CLEAN,
    "joined-boms.jsonl": b"".join(BOM + line + b"\n" for line in LINES),
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "blank-lines.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n \t\n\n"),
    "no-last-newline.jsonl": CLEAN[:-1],
    "indented.json": CLEAN.replace(b"{", b"  {"),
    "escaped.ndjson": "\n".join(json.dumps({"text": text}) for text in TEXTS).encode(),
    "KEY-CASE.JSONL": CLEAN.replace(b'"text"', b'"Text"'),
    "members.jsonl.gz": gzip.compress(CLEAN[:50]) + gzip.compress(CLEAN[50:]),
    "frames.jsonl.zst": zstandard.compress(CLEAN[:50]) + zstandard.compress(CLEAN[50:]),
    "star[*].jsonl": CLEAN,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_jsonl_as_people_save_it(tmp_path, name):
    """Pitfall: odd input."""
    assert read_texts(saved(tmp_path / name, VARIANTS[name])) == TEXTS


@pytest.mark.parametrize("content", [b"one\n\ntwo\n", BOM + b"one\r\n\r\ntwo\r\n"])
def test_plain_text_by_file_or_by_line(tmp_path, content):
    for path in (
        saved(tmp_path / "a.txt", content),
        saved(tmp_path / "a.txt.gz", gzip.compress(content)),
    ):
        assert read_texts(path) == ["one\n\ntwo\n"]
        assert read_texts(path, text_unit="line") == ["one", "two"]


@pytest.mark.parametrize("unit", ["file", "line"])
def test_jsonl_named_as_text_is_not_guessed_at(tmp_path, unit):
    path = saved(tmp_path / "corpus.txt", CLEAN)
    with pytest.raises(UserError, match="Add --input-format jsonl, or --input-format text"):
        read_texts(path, text_unit=unit)
    assert read_texts(path, text_unit=unit, input_format="jsonl") == TEXTS
    assert read_texts(path, text_unit=unit, input_format="text")[0].startswith('{"id"')


@pytest.mark.parametrize(
    "kind", [pa.string(), pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())]
)
def test_parquet(tmp_path, kind):
    table = pa.table({"id": range(len(TEXTS)), "Text": pa.array(TEXTS).cast(kind)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=3)
    assert read_texts(tmp_path / "a.parquet") == TEXTS


def test_parquet_mistakes(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": [1] * 5, "body": [*TEXTS, None]}), path, row_group_size=3)
    with pytest.raises(UserError, match=r"no text column 'text'\. Set --json-keys to one of: body"):
        read_texts(path)
    with pytest.raises(UserError, match=r"a\.parquet, row 5: not text"):
        read_texts(path, json_keys=("body",))
    with pytest.raises(UserError, match="not readable Parquet"):
        read_texts(saved(path, path.read_bytes()[:-9]))


def test_files_come_in_the_order_given_and_globs_by_name(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("z", "sub/c", "b", "sub/a"):
        write_jsonl(tmp_path / f"{name}.jsonl", [name])
    texts = read_texts(tmp_path / "z.jsonl", tmp_path / "**/[a-c].jsonl")
    assert texts == ["z", "b", "sub/a", "sub/c"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cut.jsonl.gz", gzip.compress(CLEAN)[:-9]),
        ("cut.jsonl.zst", zstandard.compress(CLEAN)[:-3]),
        ("tail.jsonl.zst", zstandard.compress(CLEAN) + b"more than a frame"),
        ("plain.jsonl.gz", CLEAN),
        ("plain.jsonl.zst", CLEAN),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_archive_is_not_a_bad_line_to_skip(tmp_path, name, content):
    """Pitfall: false success."""
    with pytest.raises(UserError, match=f"{name} is not whole"):
        read_texts(saved(tmp_path / name, content), skip_bad_lines=True)


def test_zstd_that_is_cut_anywhere_but_between_frames_is_refused(tmp_path):
    first, second = (zstandard.compress(line + b"\n") for line in LINES[:2])
    for size in {*range(len(first + second))} - {len(first)}:
        with pytest.raises(UserError, match="is not whole zstd"):
            read_texts(saved(tmp_path / "a.jsonl.zst", (first + second)[:size]))


def test_zstd_with_the_longest_window(tmp_path):
    """The header of `zstd --long=31` on a pipe asks for 2 GiB, and one raw block follows it."""
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3])
    frame += (len(CLEAN) << 3 | 1).to_bytes(3, "little") + CLEAN
    assert read_texts(saved(tmp_path / "a.jsonl.zst", frame)) == TEXTS


def test_zstd_is_expanded_only_as_far_as_it_is_read(tmp_path):
    path = saved(tmp_path / "a.jsonl.zst", zstandard.compress(b'{"text": "a"}\n' * 2_000_000))
    files = find_inputs(InputConfig(input=(str(path),)))
    next(chunks.read_batches(files, ["text"]))  # This imports the library.
    tracemalloc.start()
    try:
        next(chunks.read_batches(files, ["text"]))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Python has zstd")
def test_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "backports.zstd", None)
    with pytest.raises(UserError, match=r"pip install backports\.zstd"):
        read_texts(saved(tmp_path / "a.jsonl.zst", VARIANTS["frames.jsonl.zst"]))


@pytest.mark.parametrize(("name", "place"), [("a.jsonl", "a.jsonl:5"), ("a.txt", "a.txt")])
def test_document_past_the_limit_is_refused(tmp_path, monkeypatch, name, place):
    monkeypatch.setattr(chunks, "MAX_RECORD_BYTES", 500)
    with pytest.raises(UserError, match=f"{place} is a document of over"):
        read_texts(saved(tmp_path / name, CLEAN + b"x" * 1000))


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_shard_names_the_line_in_the_whole_file(tmp_path, ending):
    path = saved(tmp_path / "a.jsonl", ending.join([*LINES * 9, b"", b"{", *LINES]))
    for shard in (None, InputPart(2, 3)):
        with pytest.raises(UserError, match=r"a\.jsonl:38: invalid JSON"):
            read_texts(path, shard=shard)


@given(st.recursive(st.none() | st.floats() | st.text(), st.lists), st.text(), st.booleans())
def test_any_text_survives_beside_any_other_value(tmp_path_factory, other, text, escaped):
    record = json.dumps({"meta": {"text": other}, "text": text, "z": other}, ensure_ascii=escaped)
    assert read_texts(saved(tmp_path_factory.mktemp("any") / "a.jsonl", record.encode())) == [text]


@given(st.integers(0, len(LINES[1])), st.binary(max_size=4), st.integers(0, 4))
def test_damaged_line_is_read_as_json_reads_it_or_skipped(tmp_path_factory, at, junk, lost):
    damaged = LINES[1][:at] + junk.translate(None, b"\r\n") + LINES[1][at + lost :]
    try:
        expected = [json.loads(damaged.decode("utf-8-sig"))["text"]]
    except (ValueError, KeyError):
        expected = []
    path = saved(tmp_path_factory.mktemp("damaged") / "a.jsonl", damaged + b"\n" + CLEAN)
    assert read_texts(path, skip_bad_lines=True) == expected + TEXTS


@pytest.mark.parametrize(
    "line",
    [
        '{"text": "a", "id": 18446744073709551616}',
        '{"text": "a", "id": 1%s, "x": 1e999}' % ("0" * 400),
        '{"text": "a", "score": NaN, "low": -Infinity}',
        '{"text": "a", "title": "\\ud800"}',
        '{"text": "\\ud83d\\ude00\\u0000\\uffff"}',
        '{"text": "a", "text": "b"}',
        '{"text": 1, "te\\u0078t": "b", "Text": "c"}',
        '{"text": "a", "deep": %s}' % ("[" * 300 + "]" * 300),
    ],
    ids=lambda line: line[:40],
)
def test_odd_json_is_read_as_json_reads_it(tmp_path, line):
    path = saved(tmp_path / "a.jsonl", CLEAN + line.encode() + b"\n" + CLEAN)
    assert read_texts(path) == [*TEXTS, json.loads(line)["text"], *TEXTS]


def test_long_line_is_read_about_once_by_the_extents_within_it(tmp_path, monkeypatch):
    path, done = write_jsonl(tmp_path / "a.jsonl", ["a", "b" * 5000, "c"]), []

    class Counting(io.BufferedReader):
        def readline(self, limit):
            done.append(super().readline(limit))
            return done[-1]

    monkeypatch.setattr(type(path), "open", lambda path, _: Counting(io.FileIO(path)))
    assert read_texts(path) == ["a", "b" * 5000, "c"]
    assert 5000 < sum(map(len, done)) < 4 * 5000


def test_file_that_is_replaced_between_two_extents_is_refused(tmp_path):
    path = saved(tmp_path / "a.jsonl", CLEAN)
    first, second, *_ = chunks.plan_batches(find_inputs(InputConfig(input=(str(path),))), ["text"])
    assert list(chunks.read_planned(first))
    saved(tmp_path / "new", CLEAN[1:]).replace(path)
    with pytest.raises(UserError, match=r"a\.jsonl changed while it was read"):
        list(chunks.read_planned(second))


def write_any(path, texts):
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": pa.array(texts, pa.string())}), path, row_group_size=2)
    elif path.suffix == ".gz":
        path.write_bytes(gzip.compress(write_jsonl(path, texts).read_bytes()))
    else:
        write_jsonl(path, texts)
    return path


endings = st.sampled_from([".jsonl", ".jsonl.gz", ".parquet"])
documents = st.lists(st.text("ab\n", max_size=70), max_size=8)


@given(st.lists(st.tuples(endings, documents), max_size=3), st.integers(1, 40))
def test_shards_hold_every_document_once_in_order(tmp_path_factory, files, total):
    folder, files = tmp_path_factory.mktemp("shards"), [*files, (".jsonl", TEXTS)]
    paths = [write_any(folder / f"{n}{ending}", texts) for n, (ending, texts) in enumerate(files)]
    shards = [read_texts(*paths, shard=InputPart(number, total)) for number in range(total)]
    assert [text for shard in shards for text in shard] == [t for _, texts in files for t in texts]


def test_shards_of_one_file_are_even_and_may_end_on_any_byte(tmp_path):
    texts = [f"{number:02}" for number in range(12)]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    thirds = [read_texts(path, shard=InputPart(number, 3)) for number in range(3)]
    assert thirds == [texts[:4], texts[4:8], texts[8:]]
    size = saved(path, path.read_bytes().replace(b"\n", b"\r\n")).stat().st_size
    assert [
        text for n in range(size) for text in read_texts(path, shard=InputPart(n, size))
    ] == texts
