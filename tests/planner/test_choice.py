"""What --layout auto chooses, as `megatron plan` shows it, and what it refuses."""

import json
import random
from unittest import mock

import pytest

from megatron.cli import main
from megatron.config.errors import UserError
from megatron.config.flags.command_line import read_request
from megatron.planner import search
from tests.harness import ROOT

MODEL = """
    --num-layers 4 --hidden-size 256 --num-attention-heads 4 --seq-length 128 --vocab-size 1000
    --max-position-embeddings 128 --lr 1e-4 --train-samples 10000 --bf16 --layout auto
"""
ONLY_DP = "--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1"


@pytest.fixture
def plan(capsys):
    def run(ranks, *flags):
        main(["plan", *" ".join([MODEL, *flags]).split(), f"--world-size={ranks}", "--json"])
        printed = capsys.readouterr()
        return json.loads(printed.out) | {"notices": printed.err}

    return run


def test_with_nothing_fixed_it_takes_the_first_layout_of_a_search(plan):
    chosen = plan(4, "--global-batch-size 8")
    assert chosen["flags"] == plan(4, "--global-batch-size 8 --layout manual --search")["flags"]
    assert chosen["notices"] == f"For 4 h100-80gb ranks, --layout auto chose: {chosen['flags']}\n"


@pytest.mark.parametrize(
    "fixed",
    [
        "--tensor-model-parallel-size 4",
        "--pipeline-model-parallel-size 4 --pipeline-schedule gpipe",
        "--pipeline-model-parallel-size 2 --pipeline-schedule 1f1b "
        "--decoder-first-pipeline-num-layers 1",
        "--zero-stage 0 --micro-batch-size 3 --global-batch-size 48 --checkpoint-activations",
    ],
)
def test_flags_that_the_user_gives_stay_fixed(plan, fixed):
    chosen = plan(8, "--global-batch-size 48", fixed)
    assert fixed in chosen["flags"] and "no effect" not in chosen["notices"]


@pytest.mark.parametrize("seed", range(6))
def test_the_fewest_ranks_are_idle_that_let_every_batch_be_shared(plan, seed):
    draw = random.Random(seed)
    ranks, micro, unit = draw.randint(2, 40), draw.randint(1, 3), draw.choice([4, 6, 10, 18])
    sizes = [micro * unit * factor for factor in (2, 5, 8)]
    batches = [
        "--step-batch-size-schedule 0:{} 100K:{} 200K:{}".format(*sizes),
        f"--rampup-batch-size {sizes[0]} {sizes[1] - sizes[0]} 500 --global-batch-size {sizes[2]}",
    ]
    chosen = plan(ranks, ONLY_DP, f"--micro-batch-size {micro}", batches[seed % 2])
    most = max(n for n in range(1, ranks + 1) if all(size % (n * micro) == 0 for size in sizes))
    assert chosen["data_parallel_size"] == most
    assert (f"more than {most} of the {ranks} ranks" in chosen["notices"]) == (most < ranks)


def test_a_refusal_estimates_each_pipeline_once_however_many_ranks_there_are(plan):
    flags = "--global-batch-size 120 --tensor-model-parallel-size 1 --pipeline-schedule 1f1b"
    long = "--seq-length 65536 --max-position-embeddings 65536 --gpu-memory 0.5"
    long += " --context-parallel-size 1"
    with (
        mock.patch.object(search, "eager_memory", wraps=search.eager_memory) as bounded,
        mock.patch.object(search, "peak_on_device") as estimated,
        pytest.raises(SystemExit, match="finds no layout of up to 100 ranks"),
    ):
        plan(100, flags, long)
    assert (bounded.call_count, estimated.call_count) == (4, 0)


def test_a_tp_size_that_the_padded_vocabulary_forbids_is_not_chosen(plan):
    vocabulary = "--pad-vocab-size-to 1001 --make-vocab-size-divisible-by 1"
    chosen = plan(2, "--global-batch-size 1 --pipeline-model-parallel-size 1", vocabulary)
    assert "leaves rank 1 idle" in chosen["notices"]


def test_own_layers_get_sequence_parallelism_only_on_request(plan):
    flags = "--global-batch-size 1 --tensor-model-parallel-size 2"
    own = f"--customize {ROOT}/examples/own_branches.py:customize"
    assert "--sequence-parallel" in plan(2, flags)["flags"]
    assert "--sequence-parallel" not in plan(2, flags, own)["flags"]
    assert "--sequence-parallel" in plan(2, flags, own, "--sequence-parallel")["flags"]


def test_a_fixed_flag_that_the_choice_makes_nothing_of_is_named(plan):
    notices = plan(1, "--global-batch-size 8 --sequence-parallel")["notices"]
    assert notices.endswith("These have no effect in that layout: --sequence-parallel\n")


def test_fixed_flags_that_no_layout_has_are_named(plan):
    with pytest.raises(SystemExit, match="or change or drop your --tensor-model-parallel-size"):
        plan(2, "--global-batch-size 8 --tensor-model-parallel-size 4")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("", "Add --global-batch-size"),
        ("--global-batch-size 8 --dataloader-type cyclic", "order depends on the layout"),
        ("--global-batch-size 8 --deepspeed --deepspeed_config {}", 'Write "auto" there'),
    ],
)
def test_what_would_depend_on_the_choice_is_refused(flags, complaint, tmp_path):
    (file := tmp_path / "ds.json").write_text(
        '{"gradient_accumulation_steps": 2, "bf16": {"enabled": true}}'
    )
    with pytest.raises(UserError, match=complaint):
        read_request([*MODEL.split(), *flags.format(file).split()], {})


@pytest.mark.parametrize(
    "command", ["generate --prompt a --load", "sft --pretrained-checkpoint", "rlhf --save"]
)
def test_other_commands_refuse_it_before_they_open_a_model(command, tmp_path):
    with pytest.raises(SystemExit, match="can plan only pretraining"):
        main([*command.split(), str(tmp_path), "--layout=auto"])
