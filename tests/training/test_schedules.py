"""Whole runs under --decoupled-lr and --step-batch-size-schedule."""

import json

import pytest
import torch

from megatron.cli import main
from tests.harness import NO_DROPOUT, assert_same_tensors, command, layout, train, train_once
from tests.plain_gpt import PlainGpt
from tests.training.test_against_pytorch import batches_of

RUN = f"""
    {NO_DROPOUT} --num-layers 2 --init-method-std 0.2 --adam-eps 1e-3 --train-samples 17
    --step-batch-size-schedule '0:4 128:8' --lr-decay-style linear --lr-decay-samples 20
    --lr-warmup-samples 4 --lr-warmup-init 5e-4 --min-lr 2e-4
    --decoupled-lr 9e-3 --decoupled-min-lr 1e-3
"""
UNTIED = "--untie-embeddings-and-output-weights"
#: Both rates after 0, 4, 8 and 16 samples.
RATES = [(5e-4, 5e-4), (1e-3, 9e-3), (8e-4, 7e-3), (4e-4, 3e-3)]


def trained_plainly(initial, batches, embedding_factor=1):
    weights = {name: tensor.clone().requires_grad_() for name, tensor in initial.items()}
    groups = [{"params": [w], "weight_decay": 0.01 * (w.ndim > 1)} for w in weights.values()]
    optimizer, model = torch.optim.AdamW(groups, eps=1e-3), PlainGpt(weights)
    for samples, (rate, decoupled) in zip(batches, RATES, strict=True):
        for name, group in zip(weights, optimizer.param_groups, strict=True):
            group["lr"] = decoupled if name.endswith(".words") else rate
            group["lr"] *= embedding_factor if name.endswith((".words", ".positions")) else 1
        optimizer.zero_grad()
        model.loss(torch.as_tensor(samples)).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        optimizer.step()
    return {name: weight.detach() for name, weight in weights.items()}


@pytest.mark.parametrize(
    "flags",
    [
        "",
        f"{UNTIED} --optimizer-cpu-offload",
        f"{layout(pp=2, dp=2)} --zero-stage 3",
        *(
            pytest.param(f"{layout(dp=2)} {UNTIED} --zero-stage {stage}", marks=pytest.mark.slow)
            for stage in range(4)
        ),
        pytest.param(f"{layout(2, 2)} --optimizer-cpu-offload", marks=pytest.mark.slow),
    ],
)
def test_only_the_word_tables_follow_the_decoupled_rate(flags):
    run, batches = train_once(f"{RUN} {flags}".strip()), batches_of(RUN)
    assert [each.batch_size for each in run.iterations] == [*map(len, batches)] == [4, 4, 8, 8]
    assert_same_tensors(run.final["weight"], trained_plainly(run.initial["weight"], batches))


def test_a_groups_factor_multiplies_the_decoupled_rate(tmp_path):
    file = tmp_path / "groups.py"
    file.write_text("import megatron\nGROUPS = {'embedding': megatron.ParamGroup(lr_factor=2)}")
    run = train(RUN, f"--param-groups {file}:GROUPS")
    expected = trained_plainly(run.initial["weight"], batches_of(RUN), embedding_factor=2)
    assert_same_tensors(run.final["weight"], expected)


def test_a_resumed_run_keeps_its_rates_and_steps_and_logs_them(tmp_path, capsys):
    folders = f"--save {tmp_path} --load {tmp_path} --exit-interval 2"
    train(RUN, folders)
    assert_same_tensors(train(RUN, folders).final, train_once(RUN.strip()).final)
    main(["pretrain", *command(RUN, "--log-interval 2 --exit-interval 2")])
    logged = "rate: 8.000E-04 | decoupled learning rate: 7.000E-03 | global batch size:     4"
    assert logged in capsys.readouterr().out


def test_a_search_keeps_to_layouts_that_share_every_step(capsys):
    model = "--num-layers 4 --hidden-size 64 --num-attention-heads 4 --position-embedding-type rope"
    run = "--seq-length 8 --vocab-size 99 --mock-data --lr 1 --train-samples 100"
    search = "--step-batch-size-schedule 0:2 64:16 --search --world-size 4 --json"
    main(["plan", *f"{model} {run} {search}".split()])
    plan = json.loads(capsys.readouterr().out)
    assert plan["train_iters"] == 4 + 6
    assert all(n["data_parallel_size"] * n["micro_batch_size"] <= 2 for n in plan["layouts"])
