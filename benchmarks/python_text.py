"""The demo's text, Python's standard library, for benchmarks that must learn something."""

import subprocess
import sys
from pathlib import Path

from megatron.cli.demo import write_corpus

TOKENIZER = "--tokenizer-model tokenizer.model"


def megatron(folder: Path, words: str) -> None:
    if subprocess.call([sys.executable, "-m", "megatron", *words.split()], cwd=folder):
        sys.exit("A command failed.")


def prepare(folder: Path, vocab_size: int, sample_size: int) -> None:
    """Writes tokenizer.model and the dataset python_text_document, unless they are there."""
    if (folder / "python_text_document.idx").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    write_corpus(folder / "python.jsonl")
    sizes = f"--vocab-size {vocab_size} --sample-size {sample_size}"
    for words in (
        f"train-tokenizer --output-prefix tokenizer {sizes}",
        f"preprocess --output-prefix python --append-eod {TOKENIZER}",
    ):
        megatron(folder, f"{words} --input python.jsonl")
