"""Evaluations join the row of their iteration, so the file keeps one line an iteration."""

import json
import shutil
import signal

import pytest

import megatron
from megatron.training.reports.log_lines import LogLines
from tests.harness import command, corpus, train

RUN = "--num-layers 1 --train-iters 3 --eval-iters 1 --eval-interval 2"


def pretrain(folder, *flags):
    places = f"--save {folder} --load {folder} --metrics-file {folder}/rows"
    megatron.pretrain(command(RUN, places, *flags))
    return rows_in(folder)


def rows_in(folder):
    rows = map(json.loads, (folder / "rows").read_text().splitlines())
    return [{k: v for k, v in row.items() if k == "iteration" or "loss" in k} for row in rows]


@pytest.fixture(scope="module")
def expected():
    run = train(RUN)
    early, final, test = (each.loss for each in run.evaluations)
    return [
        {"iteration": 1, "loss": run.losses[0]},
        {"iteration": 2, "loss": run.losses[1], "valid/loss": early},
        {"iteration": 3, "loss": run.losses[2], "valid/loss": final, "test/loss": test},
    ]


def test_a_chain_leaves_the_rows_of_one_job(tmp_path, expected):
    assert pretrain(tmp_path, "--exit-interval 2") == expected[:2]
    assert pretrain(tmp_path) == expected
    assert pretrain(tmp_path) == expected
    assert not list(tmp_path.glob("*row.json"))


def test_a_kill_during_the_test_loses_no_row(tmp_path, expected, monkeypatch):
    def copy(_, record):
        if record.split == "test":
            shutil.copytree(tmp_path / "run", tmp_path / "killed")

    with monkeypatch.context() as patch:
        patch.setattr(LogLines, "evaluation", copy)
        pretrain(tmp_path / "run")
    assert rows_in(tmp_path / "killed") == expected[:2]
    assert pretrain(tmp_path / "killed") == expected


def test_the_next_job_adds_a_final_evaluation_that_was_cut_short(tmp_path, expected, monkeypatch):
    def interrupt(_, record):
        if record.number == 3:
            signal.raise_signal(signal.SIGUSR1)

    with monkeypatch.context() as patch:
        patch.setattr(LogLines, "iteration", interrupt)
        patch.setattr("atexit.register", lambda *_: None)
        assert list(pretrain(tmp_path)[-1]) == ["iteration", "loss"]
    assert pretrain(tmp_path) == expected


def test_groups_of_one_name_stay_apart(tmp_path):
    shares = {"train": "0:0.8", "valid": "0.8:0.9", "test": "0.9:1"}
    flags = (
        f"--{s}-weighted-split-paths 'web: 1 {share} {corpus()}'" for s, share in shares.items()
    )
    last = pretrain(tmp_path, *flags)[-1]
    assert last["valid/web/loss"] != last["test/web/loss"]
