"""Times `megatron preprocess` beside its tokenizer's batch encoding on the same cores.

The command is timed whole, from starting Python to the files being on disk. The tokenizer is timed
only inside its batch call, on texts that are already in memory.
"""

import argparse
import json
import multiprocessing
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import NamedTuple

VOCAB_SIZE = 16_000
BATCH_BYTES = 8 << 20
DOCUMENT_CHARACTERS = 4000  # about a web page


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_megabytes: float = 0


def python_source(text: str) -> list[str]:
    """Documents cut from the installed packages' source, or from 5 MB of the standard library's.

    The latter is repeated so often that a tokenizer's cache soon holds every word.
    """
    folder, pattern = {"packages": ("purelib", "**/*.py"), "stdlib": ("stdlib", "*.py")}[text]
    files = sorted(Path(sysconfig.get_path(folder)).glob(pattern))
    whole = "".join(file.read_text(encoding="utf-8", errors="replace") for file in files)
    starts = range(0, len(whole), DOCUMENT_CHARACTERS)
    return [whole[at : at + DOCUMENT_CHARACTERS] for at in starts]


def write_corpus(path: Path, flags: argparse.Namespace, megabytes: float) -> Path:
    if flags.sample:
        texts = [json.loads(line)["text"] for line in flags.sample.read_bytes().splitlines()]
    else:
        texts = python_source(flags.text)
    if flags.text == "packages":
        random.Random(0).shuffle(texts)  # Neighbours in a corpus have little in common.
    size = 0
    with path.open("w") as file:
        for text in cycle(texts):
            if size >= megabytes * 1e6:
                break
            print(json.dumps({"text": text}), file=file)
            size += len(text.encode())
    return path


def megatron(*words: object) -> Cost:
    """Its peak memory is that of its largest process."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "megatron", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Cost(time.perf_counter() - started, cpu_seconds, usage.ru_maxrss / 1e3)


def open_sentencepiece(prefix: Path, threads: int) -> Callable[[list[str]], object]:
    from sentencepiece import SentencePieceProcessor

    return partial(SentencePieceProcessor(f"{prefix}.model").encode, num_threads=threads)


def open_gpt2(prefix: Path, threads: int) -> Callable[[list[str]], object]:
    import tokenizers

    from megatron.data.tokenizer.gpt2 import read_definition

    definition = read_definition(Path(f"{prefix}-vocab.json"), Path(f"{prefix}-merges.txt"))
    engine = tokenizers.Tokenizer.from_str(json.dumps(definition))
    if version("tokenizers").startswith("0."):  # which transformers installs
        os.environ["RAYON_NUM_THREADS"] = str(threads)
        return engine.encode_batch_fast
    tokenizers.set_max_threads(threads)
    return engine.compile().encode_batch


def open_gpt2_lists(prefix: Path, threads: int) -> Callable[[list[str]], object]:
    """Also takes the ids out of the library's objects, as SentencePiece's call does."""
    encode = open_gpt2(prefix, threads)
    return lambda texts: [encoding.ids for encoding in encode(texts)]


BASELINES = {
    "sentencepiece": {"encode": open_sentencepiece},
    "gpt2": {"encode_batch": open_gpt2, "encode_batch, ids": open_gpt2_lists},
}


def time_baseline(kind: str, name: str, prefix: Path, corpus: Path, threads: int) -> Cost:
    encode = BASELINES[kind][name](prefix, threads)
    seconds = cpu_seconds = 0.0
    with corpus.open("rb") as file:
        while texts := [json.loads(line)["text"] for line in file.readlines(BATCH_BYTES)]:
            wall, cpu = time.perf_counter(), time.process_time()
            encode(texts)
            seconds += time.perf_counter() - wall
            cpu_seconds += time.process_time() - cpu
    return Cost(seconds, cpu_seconds)


def apart(function: Callable, *arguments: object):
    """Run it in a new process. A child's peak memory starts at its parent's, so we stay small."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def compare(kind: str, small: Path, large: Path, flags: argparse.Namespace) -> None:
    prefix = small.with_name(kind)
    training = ["--output-format", kind, "--vocab-size", VOCAB_SIZE, "--sample-size", 5_000_000]
    megatron("train-tokenizer", "--input", small, "--output-prefix", prefix, *training)
    tokenizer = ["--vocab-file", f"{prefix}-vocab.json", "--merge-file", f"{prefix}-merges.txt"]
    if kind == "sentencepiece":
        tokenizer = ["--tokenizer-type", "GPTSentencePieceTokenizer"]
        tokenizer += ["--tokenizer-model", f"{prefix}.model"]
    settings = ["--output-prefix", prefix, "--append-eod", "--workers", flags.workers]

    def preprocess(corpus: Path) -> Cost:
        cost = megatron("preprocess", *settings, *tokenizer, "--input", corpus)
        for output in prefix.parent.glob("*_document.*"):  # Else the next run would only compare.
            output.unlink()
        return cost

    jobs = {"preprocess": partial(preprocess, large)}
    for name in BASELINES[kind]:
        jobs[name] = partial(apart, time_baseline, kind, name, prefix, large, flags.workers)
    rounds = [{name: job() for name, job in jobs.items()} for _ in range(flags.rounds)]

    for name in jobs:
        seconds, cpu_seconds, peak = map(median, zip(*(each[name] for each in rounds), strict=True))
        if name == "preprocess":
            remark = f"peak {peak:.0f} MB; {preprocess(small).peak_megabytes:.0f} MB on a tenth"
        else:
            ratio = median(each[name].seconds / each["preprocess"].seconds for each in rounds)
            remark = f"preprocess runs at {ratio:.2f} of it"
        print(f"{kind:<15}{name:<27}{flags.megabytes / seconds:>7.1f}{cpu_seconds:>8.2f}  {remark}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=500, help="of text")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokenizers", nargs="+", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--text", choices=["packages", "stdlib"], default="packages")
    parser.add_argument("--sample", type=Path, help="JSONL to repeat, in place of Python source")
    flags = parser.parse_args()

    print(f"{flags.megabytes:g} MB, {flags.workers} cores, median of {flags.rounds} rounds")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("sentencepiece", "tokenizers"))
    print(f"{libraries:<42}{'MB/s':>7}{'CPU s':>8}")
    with tempfile.TemporaryDirectory() as folder:
        small = apart(write_corpus, Path(folder, "small.jsonl"), flags, flags.megabytes / 10)
        large = apart(write_corpus, Path(folder, "large.jsonl"), flags, flags.megabytes)
        for kind in flags.tokenizers:
            compare(kind, small, large, flags)


if __name__ == "__main__":
    main()
