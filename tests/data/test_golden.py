"""Every data value that Megatron-DeepSpeed's own code produced."""

import hashlib
import json

import numpy as np
import pytest

from megatron.config.blends import SPLITS, SplitShare, parse_split
from megatron.config.data import DataConfig
from megatron.config.tokenizer import TokenizerConfig
from megatron.data.corpus import Targets, open_corpus
from megatron.data.indexed import IndexedDataset, write_dataset
from megatron.data.sampler import rank_items
from megatron.data.source import Source
from megatron.data.tokenizer import load_tokenizer


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture(scope="module")
def golden(megatron_data):
    return json.loads((megatron_data / "golden.json").read_text())


@pytest.fixture(scope="module")
def dataset(megatron_data, golden):
    return IndexedDataset(megatron_data / golden["dataset"]["prefix"])


@pytest.fixture(scope="module")
def tail400(dataset, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("golden") / "tail400"
    write_dataset(prefix, (dataset[number] for number in range(600, 1000)))
    return prefix


@pytest.fixture(scope="module")
def tokenizer(megatron_data):
    files = megatron_data / "gpt2-tiny-vocab.json", megatron_data / "gpt2-tiny-merges.txt"
    return load_tokenizer(TokenizerConfig(vocab_file=files[0], merge_file=files[1]))


def test_reader(golden, dataset, tokenizer, megatron_data):
    assert golden["dataset"] == {
        "prefix": dataset.prefix.name,
        "dtype": dataset.tokens.dtype.name,
        "sequences": len(dataset),
        "doc_index_entries": len(dataset.document_ends) + 1,
        "tokens": len(dataset.tokens),
        "max_token_id": dataset.tokens.max(),
        "first_sizes": dataset.lengths[:5].tolist(),
        "vocab_size": tokenizer.vocab_size,
        "eod_id": tokenizer.eod,
        "documents_ending_in_eod": sum(dataset[n][-1] == tokenizer.eod for n in range(1000)),
        "sha256": {
            name: sha256((megatron_data / name).read_bytes())
            for name in golden["dataset"]["sha256"]
        },
    }


def test_writer(golden, tail400):
    for ending, expected in golden["tail400"]["sha256"].items():
        assert sha256(tail400.with_suffix(f".{ending}").read_bytes()) == expected


def test_tokenizer(golden, tokenizer):
    for case in golden["tokenizer"]:
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert tokenizer.decode(case["ids"]) == case["text"]


def test_splits(golden):
    for case in golden["splits"]:
        shares = parse_split(case["split"])
        parts = [SplitShare(shares, split).documents(case["documents"]) for split in SPLITS]
        assert [0, *(part.stop for part in parts)] == case["bounds"]
        assert [part.start for part in parts] == case["bounds"][:3]


@pytest.mark.parametrize("kind", ["single", "cyclic"])
def test_sampler(golden, kind):
    settings = golden["sampler"]["settings"]
    ranks, size = settings["data_parallel_size"], settings["micro_batch_size"]
    for rank, expected in enumerate(golden["sampler"][kind]):
        items = rank_items(
            range(settings["length"]),
            kind,
            consumed=settings["consumed_samples"],
            global_batch_size=len(expected) * ranks * size,
            micro_batch_size=size,
            data_parallel_size=ranks,
            data_parallel_rank=rank,
        )
        assert items.tolist() == expected


def facts(source):
    (epochs,), (index,) = source.plan, source.indexes
    return {
        "document_range": [source.documents.start, source.documents.stop],
        "tokens_per_epoch": source.tokens,
        "epochs": epochs.count,
        "separate_last_epoch": epochs.separate_last,
        "length": len(source),
        "doc_order_head": index.document_order[:8].tolist(),
        "shuffle_head": index.shuffle[:8].tolist(),
    }


@pytest.fixture
def first_demands(monkeypatch):
    """How many samples each source's first index was built for."""
    demands, grow_to = {}, Source.grow_to

    def record(source, samples):
        demands.setdefault(source, samples)
        grow_to(source, samples)

    monkeypatch.setattr(Source, "grow_to", record)
    return demands


@pytest.mark.parametrize("number", range(3))
def test_sample_order(golden, dataset, tail400, tokenizer, first_demands, number):
    case = golden["cases"][number]
    settings, targets = case["settings"], Targets(*case["target_samples"])
    paths = {dataset.prefix.name: str(dataset.prefix), "tail400": str(tail400)}
    words = tuple(paths.get(word, word) for word in settings["data_path"])
    corpus = open_corpus(
        DataConfig(data_path=words, split=settings["split"]),
        tokenizer,
        seq_length=settings["seq_length"],
        seed=settings["seed"],
        targets=targets,
    )

    for split, stream in {"train": corpus.train, **corpus.valid}.items():
        expected = case[split]
        samples = stream.read(np.arange(getattr(targets, split)))
        assert samples[:6, :8].tolist() == expected["first_8_tokens_of_first_6_samples"]
        assert sha256(samples[:200]) == expected["sha256_first_200"]
        assert sha256(samples) == expected["sha256_all_target"]
        assert sum(map(len, stream.sources)) == expected["length"]
        parts = expected.get("components", [expected])
        for source, part in zip(stream.sources, parts, strict=True):
            assert facts(source).items() <= part.items()
            assert part["target_samples"] == first_demands[source]
        if "components" in expected:
            dealt = np.diff([stream.positions(count) for count in range(21)], axis=0)
            assert dealt.argmax(axis=1).tolist() == expected["component_of_first_20"]
