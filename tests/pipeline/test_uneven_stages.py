"""Megatron-LM's flags for first and last stages with their own numbers of blocks."""

import dataclasses
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron import UserError
from megatron.cli import main
from megatron.config.flags.command_line import read_request
from megatron.config.megatron_split import megatron_split
from megatron.model.gpt import gpt
from megatron.model.spec import LayerSpec
from megatron.pipeline.layout import PipelineLayout
from megatron.pipeline.partition import cut_at_blocks
from megatron.training.scale_down import _fewer_blocks
from tests import megatron_core
from tests.harness import assert_same_run, command, layout, train, train_once
from tests.pipeline.test_partition import blocks

FIRST, LAST = "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"
EMBEDDING = "--account-for-embedding-in-pipeline-split"
LOSS = "--account-for-loss-in-pipeline-split"
CHUNKS, SIZE = "--num-virtual-stages-per-pipeline-rank", "--num-layers-per-virtual-pipeline-stage"


def request_of(layers, ranks, flags):
    return read_request(
        command("--train-iters 1 --num-layers", layers, layout(pp=ranks), flags), {}
    )


def blocks_of(config):
    return blocks(PipelineLayout.of(gpt(config.model, 101), config))


@pytest.mark.parametrize(
    ("layers", "ranks", "flags", "expected", "in_verify"),
    [
        (30, 4, f"{EMBEDDING} {LOSS}", [7, 8, 8, 7], [1, 2, 2, 1]),
        (11, 2, f"{LOSS} {SIZE} 3", [3, 3, 3, 2], [2, 2, 2, 1]),
        (2, 2, f"{EMBEDDING} {LOSS} {CHUNKS} 2", [0, 1, 1, 0], [0, 1, 1, 0]),
        (7, 2, f"{EMBEDDING} --pipeline-schedule zb-v", [1, 2, 2, 2], [1, 2, 2, 2]),
        (28, 4, f"{LAST} 4", [8, 8, 8, 4], [2, 2, 2, 1]),
        (7, 2, f"{FIRST} 5 {LAST} 2", [5, 2], [1, 1]),
        (14, 3, f"{FIRST} 2 {LAST} 4 {CHUNKS} 2", [1, 4, 2] * 2, [1, 2, 1] * 2),
        (12, 2, f"{CHUNKS} 3", [2] * 6, [1] * 6),
        (6, 2, f"{CHUNKS} 1", [3, 3], [1, 1]),
    ],
)
def test_blocks_a_stage(layers, ranks, flags, expected, in_verify):
    config = request_of(layers, ranks, flags).config.engine
    assert blocks_of(config) == expected
    parallel, fewer = _fewer_blocks(config.parallel, layers)
    model = dataclasses.replace(config.model, num_layers=fewer)
    assert blocks_of(dataclasses.replace(config, model=model, parallel=parallel)) == in_verify


@given(st.integers(2, 6), st.integers(1, 4), st.integers(1, 4), st.data())
def test_the_end_ranks_get_their_share_and_the_blocks_go_round_in_order(ranks, chunks, size, data):
    ends = st.none() | st.integers(1, 5).map(chunks.__mul__)
    first, last = data.draw(ends), data.draw(ends)
    shares = [first or size * chunks, *[size * chunks] * (ranks - 2), last or size * chunks]
    split = megatron_split(sum(shares), ranks, chunks, first=first, last=last)
    rounds = [[split[rank, chunk] for rank in range(ranks)] for chunk in range(chunks)]
    assert [n for each in rounds for stage in each for n in stage] == list(range(sum(shares)))
    assert all([len(stage) * chunks for stage in each] == shares for each in rounds)


@pytest.mark.slow
def test_the_split_is_that_of_megatron_core():
    printed = megatron_core.run(Path(__file__).with_name("core_splits.py"))
    # It lets the end ranks ask for more blocks than there are.
    cases = [c for c in json.loads(printed.splitlines()[-1]) if min(s[3] for s in c[1]) >= 0]
    assert len(cases) > 500
    for (*sizes, first, last, embedding, loss), stages in cases:
        split = megatron_split(
            *sizes, first=first, last=last, counts_embedding=embedding, counts_loss=loss
        )
        assert [[*place, blocks.start, len(blocks)] for place, blocks in split.items()] == stages


@pytest.mark.parametrize(
    ("layers", "ranks", "flags", "message"),
    [
        (8, 4, LOSS, "8 blocks and the loss cannot be shared evenly among 4 .* --num-layers 11"),
        (8, 2, f"{LOSS} {SIZE} 2", "multiple of 4 layers, not 9 with .* --num-layers 11"),
        (8, 4, f"{FIRST} 1", "positive multiple of 3, but is 7"),
        (8, 4, f"{FIRST} 4 {LAST} 4", "positive multiple of 2, but is 0"),
        (8, 2, f"{FIRST} 4 {LAST} 3", "must add up to 8"),
        (9, 2, f"{LAST} 3 {CHUNKS} 2", "a rank's 2 chunks. Make it 4"),
        (8, 2, f"{LAST} 2 {SIZE} 1", f"use {CHUNKS} in place"),
        (8, 2, f"{LAST} 2 {LOSS}", "exclude each other"),
        (8, 2, f"{CHUNKS} 2 {SIZE} 2", "exclude each other"),
        (8, 2, f"{LAST} 2 --pipeline-schedule zb-v", "both ends of the model on one rank"),
    ],
)
def test_what_does_not_divide_is_refused(layers, ranks, flags, message):
    with pytest.raises(UserError, match=message):
        request_of(layers, ranks, flags)


def test_flags_without_effect_are_named():
    assert request_of(4, 1, f"{FIRST} 3 {CHUNKS} 2").notices[-1].endswith(f"{CHUNKS} {FIRST}")
    assert request_of(3, 2, f"{LOSS} --pp-partition-method flops").notices[-1].endswith("-method")


def test_own_layers_stay_with_the_block_before_them():
    embedding, *two, head = gpt(request_of(2, 1, "").config.model, 101).layers
    own, stages = LayerSpec("own", head.build), [range(0), range(1), range(1, 2), range(2, 2)]
    layers = [embedding, own, two[0], own, two[1], own, head]
    assert [*map(len, cut_at_blocks(layers, stages))] == [2, 2, 1, 2]
    for lacking in [embedding, two[0], head], [*two, head]:
        with pytest.raises(UserError, match="your own model lacks some"):
            cut_at_blocks(lacking, stages)


def test_stages_without_a_block_match_one_process():
    run = "--num-layers 2 --train-iters 2"
    uneven = f"{layout(pp=2)} {EMBEDDING} {LOSS} {SIZE} 1"
    assert_same_run(train(run, uneven), train_once(run))


def test_a_plan_repeats_the_flags_and_a_search_finds_them(capsys):
    def plan(flags):
        model = "--num-layers 14 --hidden-size 4096 --num-attention-heads 32 --seq-length 2048"
        run = "--position-embedding-type rope --vocab-size 128000 --lr 1 --train-iters 1 --bf16"
        main(["plan", "--json", *f"{model} {run} --mock-data {flags}".split()])
        return json.loads(capsys.readouterr().out)

    typed = plan(f"--micro-batch-size 1 --pipeline-model-parallel-size 2 {LAST} 4 {CHUNKS} 2")
    assert f"{CHUNKS} 2 {LAST} 4 " in typed["flags"]
    found = plan("--search --world-size 4 --gpus-per-node 1 --global-batch-size 31")["layouts"]
    best = next(each for each in found if f"{EMBEDDING} {LOSS}" in each["flags"])
    assert plan(f"--gpus-per-node 1 {best['flags']}") == best


def test_the_drawing_lists_each_ranks_blocks(capsys):
    flags = f"--pipeline-model-parallel-size 2 --pipeline-schedule zb-v {LOSS}"
    main(["schedule", *flags.split(), "--num-layers", "7"])
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "Blocks of rank 0: 0 to 1, 6",
        "Blocks of rank 1: 2 to 3, 4 to 5",
    ]
