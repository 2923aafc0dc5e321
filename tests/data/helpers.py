"""Small corpora and tokenizers that the data tests make for themselves."""

import json
import subprocess
import sys
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest

from megatron.cli import main
from megatron.config.data import DataConfig
from megatron.data.corpus import Targets, open_corpus
from megatron.data.indexed import IndexedDataset, write_dataset
from megatron.data.tokenizer import NullTokenizer

ROOT = Path(__file__).parents[2]
SEQ_LENGTH, SEED = 4, 1234
TAG = 100_000  # Source n holds the ids from n * TAG on, each once.
END_OF_TEXT = 258  # in `write_gpt2`'s vocabulary


def numbered(lengths, first=0):
    """Documents in which every token differs, so a sample shows where it came from."""
    ids = count(first)
    return [list(islice(ids, length)) for length in lengths]


def write_source(folder, tag, lengths=(3, 9, 1, 14, 6) * 8):
    prefix = folder / f"source{tag}"
    write_dataset(prefix, numbered(lengths, tag * TAG), np.int32)
    return prefix


def open_data(*words, train=0, valid=0, test=0, history=None, tokenizer=None, **flags):
    """Open `--data-path WORDS`. A history goes through JSON, as it does in a checkpoint."""
    seq_length, seed = flags.pop("seq_length", SEQ_LENGTH), flags.pop("seed", SEED)
    if words:
        flags = {"data_path": tuple(map(str, words)), "split": "1"} | flags
    return open_corpus(
        DataConfig(**flags),
        tokenizer or NullTokenizer(2**31 - 1),
        seq_length=seq_length,
        seed=seed,
        targets=Targets(train, valid, test),
        history=json.loads(json.dumps(history)),
    )


def read(stream, start, end):
    return stream.read(np.arange(start, end)).tolist()


def documents_of(prefix):
    dataset = IndexedDataset(Path(prefix))
    return [dataset[number].tolist() for number in range(len(dataset))]


def files_of(prefix):
    return [Path(f"{prefix}{ending}").read_bytes() for ending in (".bin", ".idx", ".meta.json")]


def byte_characters():
    """The character that stands for each byte in GPT-2's files."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    spare = count(256)
    return [chr(byte if byte in visible else next(spare)) for byte in range(256)]


def write_gpt2(folder):
    """A tokenizer whose ids are the text's bytes, but 256 for "th" and 257 for "the"."""
    tokens = [*byte_characters(), "th", "the", "<|endoftext|>"]
    vocabulary, merges = folder / "vocab.json", folder / "merges.txt"
    vocabulary.write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    merges.write_text("#version: 0.2\nt h\nth e\n")
    return vocabulary, merges


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def real_text():
    """Paragraphs of prose and code that every machine has."""
    return Path(subprocess.__file__).read_text(encoding="utf-8").split("\n\n")


def megatron(*words):
    main(list(map(str, words)))


def refusal(*words):
    """The one line that a command ends with."""
    with pytest.raises(SystemExit) as stopped:
        megatron(*words)
    message = stopped.value.code
    assert message.startswith("megatron: error: ") and "\n" not in message
    return message


def start_python(*words, **options):
    return subprocess.Popen([sys.executable, *map(str, words)], cwd=ROOT, text=True, **options)
