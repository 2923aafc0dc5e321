"""Which files `--input` names, and which bytes of them belong to a shard."""

import glob
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from megatron.config.errors import UserError
from megatron.config.preprocess import InputConfig, InputFormat, InputPart

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_FORMATS: dict[str, InputFormat] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".txt": "text",
}


@dataclass(frozen=True)
class InputFile:
    """The records of a file that start within `span`, a range of its bytes on disk."""

    path: Path
    format: InputFormat
    compression: str | None
    by_line: bool
    size: int
    span: range

    @property
    def divisible(self) -> bool:
        return self.compression is None and (self.by_line or self.format == "parquet")


def expand_glob(pattern: str) -> list[Path]:
    """A glob's matches by name, in an order that depends on no file system or locale."""
    return [Path(match) for match in sorted(glob.glob(pattern, recursive=True))]  # noqa: PTH207


def find_inputs(config: InputConfig) -> list[InputFile]:
    return [_inspect(path, config) for pattern in config.input for path in _files(pattern)]


def records_file(path: Path) -> InputFile:
    """A file of post-training records: Parquet if it is named so, and otherwise JSON."""
    format: InputFormat = "parquet" if _named_format(path) == "parquet" else "jsonl"
    return _inspect(path, InputConfig(input=(str(path),), input_format=format))


def unused_input_flags(config: InputConfig) -> list[str]:
    """The flags that are set but that none of the files' formats reads."""
    has_text = any(file.format == "text" for file in find_inputs(config))
    return ["--text-unit"] if config.is_set("text_unit") and not has_text else []


def take_shard(files: list[InputFile], shard: InputPart) -> Iterator[InputFile]:
    """The shard's equal part of all bytes. A file that cannot be cut goes where it starts."""
    if pipe := next((file.path for file in files if not file.path.is_file()), None):
        raise UserError(f"--shard cannot divide {pipe}, which has no size. Save it to a file.")
    if not (total := sum(file.size for file in files)):
        raise UserError("the input files are empty. Check --input.")
    start, end = (total * number // shard.total for number in (shard.number, shard.number + 1))
    for file in files:
        if file.divisible:
            if span := range(max(start, 0), min(end, file.size)):
                yield replace(file, span=span)
        elif start <= 0 < end:
            yield file
        start, end = start - file.size, end - file.size


def _files(pattern: str) -> list[Path]:
    path = Path(pattern)
    if path.is_dir():
        raise UserError(f"--input {pattern} is a folder. Name its files, as in '{path}/*.jsonl'.")
    files = [path] if path.exists() else [each for each in expand_glob(pattern) if each.is_file()]
    if not files:
        raise UserError(f"--input {pattern} matches no file. Check the path.")
    return files


def _named_format(path: Path) -> InputFormat | None:
    name = path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path
    return _FORMATS.get(name.suffix.lower())


def _inspect(path: Path, config: InputConfig) -> InputFile:
    compression = _COMPRESSIONS.get(path.suffix.lower())
    format = config.input_format or _named_format(path)
    if format is None:
        raise UserError(
            f"the name of {path} does not tell its format. Use .jsonl, .txt or .parquet files, "
            "or add --input-format."
        )
    if format == "text" and len(config.json_keys) > 1:
        raise UserError(f"{path} is plain text, so it cannot fill several --json-keys. Give one.")
    by_line = format == "jsonl" or (format == "text" and config.text_unit == "line")
    size = path.stat().st_size
    return InputFile(path, format, compression, by_line, size, range(size))
