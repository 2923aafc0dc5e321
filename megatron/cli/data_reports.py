"""What the commands that prepare data print."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from megatron.config.notices import to_stderr
from megatron.config.plural import counted
from megatron.data.indexed import IndexedDataset
from megatron.data.text.documents import describe_skipped


def report_unused(flags: Sequence[str]) -> None:
    if flags:
        to_stderr(f"These flags have no effect: {' '.join(flags)}")


def report_skipped(skipped: Counter[str]) -> None:
    if skipped:
        print(f"Records {describe_skipped(skipped)}")


def report_dataset(verb: str, prefix: Path) -> None:
    dataset = IndexedDataset(prefix)
    documents = counted(len(dataset.document_ends), "document")
    print(f"{verb} {prefix}.bin and .idx: {documents}, {counted(len(dataset.tokens), 'token')}")
