import io
import json
import os
import subprocess
import sys

import pytest

from megatron.data import progress
from megatron.data.indexed import IndexedDataset
from megatron.data.text.chunks import CHUNK_BYTES
from tests.data.helpers import (
    END_OF_TEXT,
    documents_of,
    files_of,
    megatron,
    real_text,
    refusal,
    start_python,
    write_gpt2,
    write_jsonl,
)

BAD_LINES = {
    b'{"text": null}': "not text",
    b'{"text": ["a"]}': "not text",
    b'{"body": "a"}': "missing key",
    b'["a"]': "not a JSON object",
    b'{"text": "a\\ud800"}': "lone surrogate",
    b'{"text": "caf\xe9"}': "invalid UTF-8",
    b"[" * 100_000: "invalid JSON",
    b'{"text": "cut': "invalid JSON",
}


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out/corpus_text_document"


@pytest.fixture
def command(tmp_path):
    """To be followed by the input files."""
    vocabulary, merges = write_gpt2(tmp_path)
    tokenizer = "--vocab", vocabulary, "--merge-file", merges
    return "preprocess", "--output-prefix", tmp_path / "out/corpus", *tokenizer, "--input"


def write_megabytes(path, megabytes):
    block = write_jsonl(path, real_text()).read_bytes()
    path.write_bytes(block * (int(megabytes * 1e6) // len(block)))
    return path


def test_megatrons_own_command_line(tmp_path, output):
    vocabulary, merges = write_gpt2(tmp_path)
    corpus = write_jsonl(tmp_path / "corpus.json", ["the end", "", "é"])
    line = (
        f"tools/preprocess_data.py --input {corpus} --output-prefix {output.parent}/corpus "
        f"--vocab {vocabulary} --dataset-impl mmap --tokenizer-type GPT2BPETokenizer "
        f"--merge {merges} --append-eod --workers 2 --log-interval 10 --keep-newlines"
    )
    with start_python(*line.split(), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tool:
        printed, notices = tool.communicate()
    assert tool.returncode == 0
    assert documents_of(output) == [[257, *b" end", END_OF_TEXT], [*"é".encode(), END_OF_TEXT]]
    assert printed.splitlines() == [
        f"Wrote {output}.bin and .idx: 2 documents, 9 tokens",
        "Records skipped 1: 1 without tokens",
    ]
    assert notices == "These flags have no effect: --keep-newlines --log-interval\n"


def test_each_key_gets_a_dataset(command, tmp_path, output):
    corpus = tmp_path / "a.jsonl"
    corpus.write_text('{"text": "a", "title": ""}\n{"text": "b", "title": "c"}\n')
    megatron(*command, corpus, "--json-keys", "text", "title")
    assert documents_of(output) == [[97], [98]]
    assert documents_of(output.with_name("corpus_title_document")) == [[99]]


@pytest.mark.parametrize("line", BAD_LINES, ids=BAD_LINES.values())
def test_bad_line_is_named_and_nothing_is_left(command, tmp_path, output, line):
    """Pitfall: odd input."""
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\n\n' + line)
    message = refusal(*command, tmp_path / "a.jsonl")
    assert f"a.jsonl:3: {BAD_LINES[line]} (" in message and "--skip-bad-lines" in message
    assert not list(output.parent.iterdir())


def test_skipped_lines_are_counted_by_reason(command, tmp_path, output, capsys):
    """Pitfall: odd input."""
    good = '\ufeff{"text": "a\u2028"}\r\n{"text": ""}\r\n\r\n'.encode()
    (tmp_path / "a.jsonl").write_bytes(b"\n".join(good + line for line in BAD_LINES))
    megatron(*command, tmp_path / "a.jsonl", "--skip-bad-lines", "--append-eod")
    assert documents_of(output) == [[*"a\u2028".encode(), END_OF_TEXT]] * len(BAD_LINES)
    assert capsys.readouterr().out.endswith(
        "skipped 16: 2 invalid JSON, 1 invalid UTF-8, 1 lone surrogate, 1 missing key, "
        "1 not a JSON object, 2 not text, 8 without tokens\n"
    )


def test_id_beyond_the_vocabulary_is_a_bad_line(tmp_path, output):
    corpus = write_jsonl(tmp_path / "ids.jsonl", ["1 2", "3 10", "4"])
    words = "--input", corpus, "--output-prefix", tmp_path / "out/corpus", "--vocab-size", 10
    assert "ids.jsonl:2: not encodable (id 10 is outside" in refusal("preprocess", *words)
    megatron("preprocess", *words, "--skip-bad-lines")
    assert documents_of(output) == [[1, 2], [4]]


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.jsonl", "", "", "the input has no text"),
        ("a.jsonl", "", "--shard 0/2", "the input files are empty"),
        ("a.jsonl", '{"text": ""}', "--append-eod", "the input has no text"),
        ("a.jsonl", '{"body": "a"}', "", "it has 'body'"),
        ("a.jsonl", '{"body": "a"}', "--skip-bad-lines", "no text (skipped 1: 1 missing key)"),
        ("a.jsonl", '{"body": "a"}', "--skip-bad-lines --shard 0/1", "the input has no text"),
        ("a.csv", "text\na", "", "does not tell its format"),
    ],
)
def test_input_without_text_fails(command, tmp_path, name, content, flags, message):
    """Pitfall: false success."""
    (tmp_path / name).write_text(content)
    assert message in refusal(*command, tmp_path / name, *flags.split())
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--split-sentences", "--split-sentences is not supported"),
        ("--dataset-impl lazy", "must be one of mmap"),
        ("--shard 4/4", "0 <= I < N"),
        ("--shard 1", "must be I/N"),
        ("--workers 0", "at least 1"),
        ("--output-prefix out/", "must end in a name"),
        ("--json-keys a a", "names a key twice"),
        ("--input .", "is a folder"),
        ("--input absent*.jsonl", "matches no file"),
        ("--vocab absent.json", "absent.json: No such file"),
    ],
)
def test_wrong_flags(command, tmp_path, flags, message):
    assert message in refusal(*command, write_jsonl(tmp_path / "a.jsonl", ["a"]), *flags.split())


def test_killed_job_leaves_no_dataset_and_a_rerun_cleans_up(command, tmp_path, output):
    """Pitfall: false success. The job reads a pipe that is never closed, so it cannot finish."""
    corpus = write_megabytes(tmp_path / "a.jsonl", 10 * CHUNK_BYTES / 1e6)
    words = *command, "/dev/stdin", "--input-format", "jsonl", "--workers", 2
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start_python("-m", "megatron", *words, **pipes) as job:
        job.stdin.write(corpus.read_text())
        job.stdin.flush()
        job.kill()
        assert job.stderr.read() == ""  # It ends once the workers, which share it, are gone.
    assert next(output.parent.rglob("*.bin")).stat().st_size
    assert {path.suffix for path in output.parent.iterdir()} == {".megatron3d-partial"}

    megatron(*command, write_jsonl(corpus, ["a"]))
    assert documents_of(output) == [[97]]
    assert {path.suffix for path in output.parent.iterdir()} == {".bin", ".idx", ".json"}


def test_failed_rerun_keeps_the_earlier_output(command, tmp_path, output):
    megatron(*command, write_jsonl(tmp_path / "a.jsonl", ["a"]))
    assert "not text" in refusal(*command, write_jsonl(tmp_path / "a.jsonl", ["b", None]))
    assert documents_of(output) == [[97]]


# A process inherits its parent's peak memory, so a small one stands between pytest and the job.
MEASURE = """
import resource, subprocess, sys
job = "import megatron.cli as m, megatron.data.text.chunks as c; c.CHUNK_BYTES = 1 << 14; m.main()"
subprocess.run([sys.executable, "-c", job, *sys.argv[1:]], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def test_memory_is_flat_and_bytes_do_not_depend_on_workers(command, tmp_path, output):
    """Pitfall: unbounded memory. Small chunks let a small input fill every queue."""

    def peak(corpus, workers):
        words = "-c", MEASURE, *command, corpus, "--workers", workers, "--overwrite"
        with start_python(*words, stdout=subprocess.PIPE) as job:
            return int(job.stdout.read())

    small, large = (write_megabytes(tmp_path / f"{size}.jsonl", size) for size in (0.5, 4.5))
    written = []
    for workers in (1, 2):
        before, after = peak(small, workers), peak(large, workers)
        assert after - before < 1500  # In KiB. The input grows by 4,000, and its tokens by more.
        written.append(hash(tuple(files_of(output))))
    assert written[0] == written[1]


@pytest.mark.parametrize(("size", "dtype"), [(65499, "uint16"), (65536, "int32"), (65537, "int32")])
def test_top_id_round_trips(tmp_path, output, size, dtype):
    """Pitfall: integer width."""
    corpus = write_jsonl(tmp_path / "ids.jsonl", [f"0 {size - 1}"])
    words = "--input", corpus, "--output-prefix", tmp_path / "out/corpus", "--vocab-size", size
    megatron("preprocess", *words, "--append-eod")
    assert documents_of(output) == [[0, size - 1, size - 1]]
    assert IndexedDataset(output).tokens.dtype == dtype


@pytest.mark.parametrize(("size", "added"), [(65530, 10), (65490, 50)])
def test_added_tokens_widen_the_ids(tmp_path, output, size, added):
    """Pitfall: integer width."""
    vocabulary, _ = write_gpt2(tmp_path)
    ids = json.loads(vocabulary.read_text())
    vocabulary.write_text(json.dumps(ids | {f"filler{n}": n for n in range(len(ids), size)}))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    megatron(
        *("preprocess", "--input", write_jsonl(tmp_path / "a.jsonl", [f"<extra_id_{added - 1}>"])),
        *("--output-prefix", tmp_path / "out/corpus", "--tokenizer-type", "PretrainedFromHF"),
        *("--tokenizer-name-or-path", tmp_path, "--vocab-extra-ids", added),
    )
    assert documents_of(output) == [[65539]]


def test_rerun_skips_a_finished_shard_until_something_changes(command, tmp_path, capsys):
    corpus = write_jsonl(tmp_path / "a.jsonl", ["a", "b"])
    shard = tmp_path / "out/corpus-00001-of-00002_text_document"

    def rerun(*flags):
        megatron(*command, corpus, "--shard", "1/2", "--overwrite", *flags)
        return capsys.readouterr().out.split()[0], documents_of(shard)

    assert rerun() == ("Wrote", [[98]])
    assert rerun() == ("Kept", [[98]])
    os.truncate(f"{shard}.bin", 1)
    assert rerun() == ("Wrote", [[98]])
    write_jsonl(corpus, ["aa", "cc"])
    assert rerun() == ("Wrote", [[99, 99]])
    assert rerun("--append-eod") == ("Wrote", [[99, 99, END_OF_TEXT]])


def test_progress_in_a_log_and_on_a_terminal(command, tmp_path, monkeypatch, capsys):
    corpus = write_megabytes(tmp_path / "a.jsonl", 2)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    megatron(*command, corpus)
    assert capsys.readouterr().err.splitlines()[-1].startswith("Tokenizing: 2 of 2 MB, ")

    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    megatron(*command, corpus)
    assert "2.0/2.0 MB" in terminal.getvalue()
