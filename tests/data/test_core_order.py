"""`--sample-order core`, sample for sample against megatron-core's own datasets."""

import json
from pathlib import Path
from random import Random

import pytest

from megatron.config.blends import SPLITS
from tests import megatron_core
from tests.data.helpers import open_data, read, write_source

CASES = 30


def write_sources(folder):
    """Sources of many sizes, with empty documents among the others."""
    random = Random(0)
    counts = [random.randint(20, 45) for _ in range(12)]
    lengths = [[random.choice([0, *range(4, 15)]) for _ in range(count)] for count in counts]
    return [str(write_source(folder, tag, each)) for tag, each in enumerate(lengths)]


def draw_blend(random, sources):
    # NumPy adds eight or more weights in another order, and tenths make ties.
    prefixes = random.sample(sources, random.choice([1, 1, 2, 3, 9, 12]))
    if random.random() < 0.3:
        return prefixes
    return [word for prefix in prefixes for word in (f"0.{random.randint(1, 9)}", prefix)]


def draw_case(number, sources):
    random = Random(number)
    if random.random() < 0.6:
        shares = [random.randint(4, 9), random.randint(3, 5), random.choice([0, 3, 4])]
        flags = {"data_path": draw_blend(random, sources), "split": ",".join(map(str, shares))}
    else:
        flags = {f"{split}_data_path": draw_blend(random, sources) for split in SPLITS}
    targets = [random.randint(1, most) for most in (400, 80, 30)]
    shape = {"seq_length": random.randint(2, 6), "seed": random.randrange(2**32)}
    return {"flags": flags, "targets": targets, **shape}


def open_case(case, **more):
    flags = {k: v if k == "split" else tuple(v) for k, v in case["flags"].items()}
    flags |= dict(zip(SPLITS, case["targets"], strict=True))
    return open_data(seq_length=case["seq_length"], seed=case["seed"], **flags | more)


def streams(corpus):
    return corpus.train, corpus.valid.get("valid"), corpus.test.get("test")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Each case, with megatron-core's samples of its three splits."""
    folder = tmp_path_factory.mktemp("core")
    sources = write_sources(folder)
    cases = [draw_case(number, sources) for number in range(CASES)]
    (folder / "cases.json").write_text(json.dumps(cases))
    printed = megatron_core.run(Path(__file__).with_name("core_datasets.py"), folder / "cases.json")
    return list(zip(cases, json.loads(printed.splitlines()[-1]), strict=True))


def test_every_split_has_megatron_cores_samples(cases):
    for case, expected in cases:
        ours = streams(open_case(case, sample_order="core"))
        for stream, samples, target in zip(ours, expected, case["targets"], strict=True):
            assert (stream is None) == (samples is None), case
            if samples:
                assert len(stream) >= target
                assert read(stream, 0, min(target, len(samples))) == samples[:target], case


def test_cyclic_streams_are_as_long_as_megatron_cores(cases):
    for case, expected in cases:
        ours = streams(open_case(case, sample_order="core", dataloader_type="cyclic"))
        assert [stream and read(stream, 0, len(stream)) for stream in ours] == expected, case


def test_run_taken_over_goes_on_without_the_flag_even_if_longer(cases):
    for case, (samples, *_) in cases:
        end = min(case["targets"][0], len(samples))
        history = open_case(case, sample_order="core").history(end // 2)
        stream = open_case(case, history=history, train=2 * end + 500).train
        assert read(stream, end // 2, end) == samples[end // 2 : end], case
