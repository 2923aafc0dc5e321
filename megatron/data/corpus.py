"""From data flags to the streams that a run trains and evaluates on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from megatron.config.blends import SPLITS, Ingredient, Split, parse_split
from megatron.config.data import DataConfig
from megatron.config.errors import UserError
from megatron.data.cache import IndexCache
from megatron.data.dataset import Dataset, open_datasets
from megatron.data.files import JSON
from megatron.data.history import History
from megatron.data.indexed import IndexedDataset
from megatron.data.mock import MockStream
from megatron.data.ordering import ORDERINGS, Ordering
from megatron.data.source import Sampling
from megatron.data.stream import BlendedStream, Part, SampleStream
from megatron.data.summary import describe_resume, describe_stream
from megatron.data.tokenizer import Tokenizer

__all__ = [
    "Corpus",
    "SampleStream",
    "Streams",
    "Targets",
    "check_files",
    "open_corpus",
    "require_tokenizer",
]

_NO_DATA = "no data given. Add --data-path PREFIX, or --mock-data to try things out."
_CHECKED_EARLY = 100  # of each group's sources


class Targets(NamedTuple):
    """How many samples a whole run needs of each split, counting those before a resume."""

    train: int
    valid: int
    test: int


Streams = dict[Split, dict[str, SampleStream]]  # by split, then by group


class Corpus:
    """A run's streams. Validation and test have one for each group, or none."""

    def __init__(
        self,
        streams: Streams,
        summary: list[str],
        past: History | None = None,
        cache_failure: OSError | None = None,
    ) -> None:
        #: Why the indexes are in memory only, if they are.
        self.cache_failure = cache_failure
        self.train: SampleStream | None = next(iter(streams["train"].values()), None)
        self.valid, self.test = streams["valid"], streams["test"]
        self._summary, self._past = summary, past

    def describe(self) -> list[str]:
        """A few lines for the start-up summary."""
        return list(self._summary)

    def history(self, consumed_train: int) -> JSON:
        """What `open_corpus` needs to continue after that many training samples."""
        if isinstance(self.train, BlendedStream):
            return self.train.history(consumed_train).to_json()
        return replace(self._past, consumed=consumed_train).to_json() if self._past else None


def check_files(config: DataConfig, tokenizer: Tokenizer, targets: Targets) -> None:
    """Check the first datasets' headers and tokenizer, to fail early. `open_corpus` checks all."""
    if config.mock_data:
        return
    if not config.given_paths():
        raise UserError(_NO_DATA)
    splits = (split for split, target in zip(SPLITS, targets, strict=True) if target)
    groups = (group for split in splits for group in config.groups(split).values())
    for prefix in dict.fromkeys(each.prefix for group in groups for each in group[:_CHECKED_EARLY]):
        require_tokenizer(IndexedDataset(prefix, scan=False), tokenizer)


def open_corpus(
    config: DataConfig,
    tokenizer: Tokenizer,
    *,
    seq_length: int,
    seed: int,
    targets: Targets,
    history: JSON | None = None,
) -> Corpus:
    """Check the data and build or find its indexes. Each rank does so alone."""
    if not 0 <= seed < 2**32:
        raise UserError(f"--seed is {seed}, but the data order needs one from 0 to {2**32 - 1}.")
    fresh = History(seed, seq_length, config.dataloader_type)
    past = fresh if history is None else History.from_json(history)
    fresh = replace(fresh, sample_order=config.sample_order or past.sample_order)
    if targets.train and past.sources:
        past.require_same_order(fresh)
    elif targets.train:
        past = replace(fresh, consumed=past.consumed)
    if config.mock_data:
        corpus = _open_mock(config, tokenizer, targets, fresh, past)
    elif config.given_paths():
        corpus = _open_files(config, tokenizer, targets, fresh, past)
    else:
        raise UserError(_NO_DATA)
    if targets.train and corpus.train is None:
        raise UserError(
            "no documents are left to train on. Give training a larger share of --split, or add "
            "--train-data-path or --train-weighted-split-paths."
        )
    return corpus


def _open_mock(
    config: DataConfig, tokenizer: Tokenizer, targets: Targets, fresh: History, past: History
) -> Corpus:
    if targets.train and past.sources:
        raise UserError(
            "the checkpoint was trained on real data, and would lose its place in it. Remove "
            "--mock-data, or add --finetune."
        )
    streams: Streams = {split: {} for split in SPLITS}
    for number, (split, share) in enumerate(zip(SPLITS, parse_split(config.split), strict=True)):
        if share and targets[number]:
            shape = fresh.seq_length, tokenizer.vocab_size, tokenizer.eod
            streams[split][split] = MockStream(fresh.seed, number, targets[number], *shape)
    return Corpus(streams, [f"mock data with {tokenizer.vocab_size:,} token ids"], past)


def _open_files(
    config: DataConfig, tokenizer: Tokenizer, targets: Targets, fresh: History, past: History
) -> Corpus:
    indexes = IndexCache(config.data_cache_path)
    ordering = ORDERINGS[fresh.sample_order]
    sampling = Sampling(fresh.seq_length, fresh.seed, ordering, tokenizer.vocab_size, indexes)
    groups = [
        (split, name, target, ingredients)
        for split, target in zip(SPLITS, targets, strict=True)
        if target
        for name, ingredients in config.groups(split).items()
    ]
    datasets = _open_checked((ingredients for *_, ingredients in groups), tokenizer, indexes)

    streams: Streams = {split: {} for split in SPLITS}
    is_default = fresh.sample_order == History.sample_order
    summary = [] if is_default else [f"sample order: {fresh.sample_order}"]
    for split, name, target, ingredients in groups:
        label = split if name == split else f"{split} {name}"
        parts, empty = _cut_parts(ingredients, datasets, ordering)
        if empty and split == "train":
            raise UserError(
                f"{empty[0].prefix} has no tokens to train on among its {len(empty[0]):,} "
                "documents. Give training a larger share of them, or leave the prefix out."
            )
        if not parts:
            summary.append(f"{label}: no documents, so it is skipped")
            continue
        # Megatron takes a lone prefix for a blend if --data-path gives it a weight.
        blends_lone = config.is_set("data_path") or (
            ordering.blends_lone_split_path and config.is_set(f"{split}_data_path")
        )
        is_blend = len(ingredients) > 1 or (blends_lone and ingredients[0].weight is not None)
        continued = past if split == "train" else fresh
        streams[split][name] = stream = BlendedStream(parts, target, is_blend, sampling, continued)
        summary += describe_stream(label, stream, target, len(empty))
        summary += describe_resume(stream, continued)
    indexes.fill()
    return Corpus(streams, [*summary, indexes.describe()], past, indexes.failure)


def _open_checked(
    groups: Iterable[Sequence[Ingredient]], tokenizer: Tokenizer, cache: IndexCache
) -> dict[Path, Dataset]:
    datasets = open_datasets((each.prefix for group in groups for each in group), cache)
    for dataset in datasets.values():
        require_tokenizer(dataset, tokenizer)
    return datasets


def _cut_parts(
    ingredients: Sequence[Ingredient], datasets: Mapping[Path, Dataset], ordering: Ordering
) -> tuple[list[Part], list[Dataset]]:
    """The parts that have weight and tokens, and the datasets that have only weight."""
    parts, empty = [], []
    for ingredient in ingredients:
        if ingredient.weight == 0:
            continue
        dataset = datasets[ingredient.prefix]
        documents = ordering.documents(ingredient.portion, len(dataset))
        if dataset.count_tokens(documents):
            parts.append(Part(dataset, documents, ingredient.weight))
        else:
            empty.append(dataset)
    return parts, empty


def require_tokenizer(dataset: Dataset | IndexedDataset, tokenizer: Tokenizer) -> None:
    made_by = dataset.metadata.get("tokenizer")
    if made_by and not tokenizer.agrees_with(made_by):
        raise UserError(
            f"{dataset.prefix} was made with another tokenizer ({_identify(made_by)}) than this "
            f"run's ({_identify(tokenizer.description())}). Use that one, or preprocess again."
        )


def _identify(tokenizer: dict[str, JSON]) -> str:
    return "{kind}, {vocab_size:,} ids, end {eod}, fingerprint {fingerprint:.8}".format(**tokenizer)
