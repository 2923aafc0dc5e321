"""The flags of the commands that prepare data."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from megatron.config.errors import UserError
from megatron.config.fields import Config, flag
from megatron.config.outputs import OVERWRITE
from megatron.config.tokenizer import TokenizerConfig

InputFormat = Literal["jsonl", "parquet", "text"]


class InputPart(NamedTuple):
    """The part of the input that `--shard NUMBER/TOTAL` selects."""

    number: int
    total: int


@dataclass(frozen=True, kw_only=True)
class InputConfig(Config):
    """Input."""

    input: tuple[str, ...] = flag(
        "Files or globs: .jsonl, .json or .txt (also .gz or .zst), or .parquet.", metavar="FILE"
    )
    input_format: InputFormat | None = flag("The files' format, whatever their endings say.", None)
    json_keys: tuple[str, ...] = flag("Keys or columns that hold text.", ("text",), metavar="KEY")
    text_unit: Literal["file", "line"] = flag("What counts as one document in plain text.", "file")
    skip_bad_lines: bool = flag("Skip and count what cannot be read, instead of stopping.", False)

    def check(self) -> None:
        if len(set(self.json_keys)) < len(self.json_keys):
            raise UserError("--json-keys names a key twice. Name each once.")


@dataclass(frozen=True, kw_only=True)
class _WritesPrefix(Config):
    _NO_EFFECT: ClassVar[tuple[str, ...]] = ()

    output_prefix: str = flag("Start of the output files' paths.", metavar="PREFIX")
    overwrite: bool = flag(OVERWRITE, False)

    def check(self) -> None:
        if self.output_prefix.rpartition("/")[2] in ("", ".", ".."):
            example = Path(self.output_prefix, "corpus")
            raise UserError(f"--output-prefix must end in a name, such as {example}.")

    def unused_flags(self) -> list[str]:
        return self.set_flags(*self._NO_EFFECT)


@dataclass(frozen=True, kw_only=True)
class PreprocessConfig(_WritesPrefix):
    """Tokenize a corpus into PREFIX_KEY_document.bin and .idx."""

    _NO_EFFECT = (
        "keep_newlines",
        "log_interval",
        "make_vocab_size_divisible_by",
        "pad_vocab_size_to",
        "datasets",
    )

    inputs: InputConfig
    tokenizer: TokenizerConfig
    append_eod: bool = flag("End each document with the end-of-document token.", False)
    workers: int = flag("Tokenizer processes, one core each.", 1, at_least=1, at_most=1024)
    shard: str | None = flag("Take only part I of N of the input, from 0.", None, metavar="I/N")
    dataset_impl: Literal["mmap"] = flag("The output format. GPT reads only mmap.", "mmap")
    split_sentences: bool = flag("Refused: only BERT needs it.", False)
    keep_newlines: bool = flag("No effect: newlines are always kept.", False)
    log_interval: int | None = flag("No effect: progress is shown by time.", None)
    make_vocab_size_divisible_by: int | None = flag("No effect: training pads it.", None)
    pad_vocab_size_to: int | None = flag("No effect: training pads the vocabulary.", None)
    datasets: tuple[str, ...] = flag("No effect: --input names the files.", ())

    def check(self) -> None:
        super().check()
        if self.split_sentences:
            raise UserError(
                "--split-sentences is not supported: GPT needs whole documents. Drop it."
            )
        if self.shard is not None:
            _parse_shard(self.shard)

    @property
    def part(self) -> InputPart | None:
        return None if self.shard is None else _parse_shard(self.shard)

    def unused_flags(self) -> list[str]:
        return self.tokenizer.unused_flags() + super().unused_flags()


@dataclass(frozen=True, kw_only=True)
class TrainTokenizerConfig(_WritesPrefix):
    """Train a BPE tokenizer on a sample of a corpus."""

    inputs: InputConfig
    vocab_size: int = flag("Number of ids, special ones included.", at_least=300, at_most=2**20)
    output_format: Literal["sentencepiece", "gpt2"] = flag(
        "Write PREFIX.model, or PREFIX-vocab.json and PREFIX-merges.txt.", "sentencepiece"
    )
    sample_size: int = flag("Most characters to train on.", 100_000_000, at_least=10_000)
    seed: int = flag("Seed that picks the sample of the corpus.", 1234)


@dataclass(frozen=True, kw_only=True)
class MergeConfig(_WritesPrefix):
    """Join datasets into PREFIX.bin and PREFIX.idx."""

    _NO_EFFECT = ("merge", "torch_backend", "local_rank")

    datasets: tuple[str, ...] = flag("Prefixes or globs to join, in order.", (), metavar="PREFIX")
    input: Path | None = flag("A folder, whose datasets are joined in order of name.", None)
    merge: Literal["serial", "distributed"] | None = flag("No effect: one process merges.", None)
    torch_backend: Literal["gloo", "mpi"] | None = flag("No effect: one process merges.", None)
    local_rank: int | None = flag("No effect.", None, aliases=("--local_rank",))

    def check(self) -> None:
        super().check()
        self.at_most_one("datasets", "input")
        if not self.datasets and not self.input:
            raise UserError("add --datasets PREFIX ... or --input FOLDER.")


def _parse_shard(text: str) -> InputPart:
    match = re.fullmatch(r"\s*(\d{1,5})\s*/\s*(\d{1,5})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(
            f"--shard is {text}, but must be I/N with 0 <= I < N < 100000, such as 0/8."
        )
    return InputPart(int(match[1]), int(match[2]))
