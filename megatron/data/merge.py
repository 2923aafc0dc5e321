"""Joins datasets into one."""

import glob
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megatron.config.blends import without_companions
from megatron.config.errors import UserError
from megatron.config.preprocess import MergeConfig
from megatron.data.files import JSON, with_ending
from megatron.data.indexed import IndexedDataset, IndexedWriter, bare_prefix
from megatron.data.overlap import require_all_shards, require_distinct
from megatron.data.progress import byte_progress
from megatron.data.text.inputs import expand_glob


def merge(config: MergeConfig) -> Path:
    """Write the datasets end to end, in the widest of their token types."""
    output = Path(config.output_prefix)
    datasets = [IndexedDataset(prefix) for prefix in _find_prefixes(config, output)]
    _require_mergeable(datasets, output)
    require_all_shards(datasets)
    metadata = _common_tokenizer(datasets)
    require_distinct(datasets, named=set(map(Path, config.datasets)))
    dtype = np.result_type(*{dataset.tokens.dtype for dataset in datasets})
    total = sum(dataset.tokens.nbytes for dataset in datasets)
    with (
        IndexedWriter(output, dtype, config.overwrite) as writer,
        byte_progress("Merging", total) as advance,
    ):
        while datasets:
            dataset = datasets.pop(0)  # Dropping it unmaps the pages that were read.
            writer.add_dataset(dataset)
            advance(dataset.tokens.nbytes)
        writer.commit(**metadata)
    return output


def _find_prefixes(config: MergeConfig, output: Path) -> list[Path]:
    if config.input:
        return _matches(f"{glob.escape(str(config.input))}/*", output)
    prefixes: list[Path] = []
    for name in without_companions(config.datasets):
        path = Path(name)
        if glob.escape(name) != name and not with_ending(path, ".idx").exists():
            prefixes += _matches(str(bare_prefix(path)), output)
        else:
            prefixes.append(path)
    return prefixes


def _matches(pattern: str, output: Path) -> list[Path]:
    """The prefixes that a glob finds, but for the output. Half a pair counts, to be reported."""
    files = expand_glob(f"{pattern}.idx") + expand_glob(f"{pattern}.bin")
    prefixes = sorted({file.with_suffix("") for file in files}, key=str)
    prefixes = [prefix for prefix in prefixes if prefix.resolve() != output.resolve()]
    if not prefixes:
        raise UserError(f"no dataset matches {pattern}.idx. Check the path.")
    return prefixes


def _require_mergeable(datasets: Sequence[IndexedDataset], output: Path) -> None:
    for dataset in datasets:
        if dataset.prefix.resolve() == output.resolve():
            raise UserError(f"{output} is one of the inputs. Choose another --output-prefix.")
        if dataset.is_multimodal:
            raise UserError(f"{dataset.prefix} is multimodal, which a merge would lose. Drop it.")
    if not any(len(dataset.tokens) for dataset in datasets):
        raise UserError("the datasets have no tokens. Check the input that they were made from.")


def _common_tokenizer(datasets: Sequence[IndexedDataset]) -> dict[str, JSON]:
    known = [dataset for dataset in datasets if "tokenizer" in dataset.metadata]
    if not known:
        return {}
    tokenizer = known[0].metadata["tokenizer"]
    for dataset in known:
        if dataset.metadata["tokenizer"]["fingerprint"] != tokenizer["fingerprint"]:
            raise UserError(
                f"{known[0].prefix} and {dataset.prefix} were made with different tokenizers. "
                "Preprocess them with the same one."
            )
    return {"tokenizer": tokenizer}
