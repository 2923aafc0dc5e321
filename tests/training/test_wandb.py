"""Logging to Weights & Biases. The library runs offline, and a stand-in plays its faults."""

import json
import os
import signal
import sys
import time

import pytest

import megatron
from megatron.cli import main
from megatron.training.reports import wandb_run
from megatron.training.reports.log_lines import LogLines
from tests.harness import command, train_once
from tests.posttrain import rig
from tests.training.test_spikes import planted

RUN = "--num-layers 1 --train-iters 4 --eval-iters 1 --eval-interval 2"
STAND_IN = """
import json, os, time
class Error(Exception): pass
def note(*call):
    with open(os.environ["CALLS"], "a") as file:
        print(json.dumps(call), file=file)
class Run:
    offline, resumed, summary = True, "HAS" in os.environ, {"_step": int(os.getenv("HAS", 0))}
    def log(self, values, step):
        exec(os.getenv("IN_LOG", ""))
        note("log", step, values)
    def finish(self, code): note("finish", code)
def init(**arguments):
    exec(os.getenv("IN_INIT", ""))
    note("init", arguments, os.getpid())
    return Run()
def teardown(): pass
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.delenv("WANDB_RUN_ID", raising=False)
    for kind in "", "CONFIG_", "CACHE_", "DATA_":
        monkeypatch.setenv(f"WANDB_{kind}DIR", str(tmp_path))


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """Puts the stand-in in the library's place. The result lists the calls of one name."""
    (tmp_path / "wandb.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CALLS", str(path := tmp_path / "calls"))
    path.touch()
    return lambda name: [
        c[1:] for c in map(json.loads, path.read_text().splitlines()) if c[0] == name
    ]


def pretrain(folder, *flags):
    places = f"--save {folder}/run --load {folder}/run --wandb-project gpt"
    megatron.pretrain(command(RUN, places, *flags))


def records_in(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, of chunks with headers of seven bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, is_end = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6] in (1, 4)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        at += left if (left := -at % 32768) < 7 else 0
        if is_end:
            yield Record.FromString(record)
            record = b""


def test_the_library_keeps_megatrons_keys_offline(tmp_path):
    pretrain(tmp_path, "--wandb-exp-name first --wandb-entity lab")
    [path] = tmp_path.glob("run/wandb/wandb/offline-run-*/*.wandb")
    records, expected = list(records_in(path)), train_once(RUN)
    run = next(each.run for each in records if each.HasField("run"))
    assert (run.project, run.display_name, run.entity) == ("gpt", "first", "lab")
    assert {each.key: each.value_json for each in run.config.update}["hidden_size"] == "32"
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in records
        if each.HasField("history")
    ]
    assert [(row["_step"], row["lm loss"]) for row in rows] == list(enumerate(expected.losses, 1))
    assert rows[1]["lm loss validation"] == expected.evaluations[0].loss


def test_a_chain_is_one_run_until_it_goes_back(tmp_path, calls, monkeypatch):
    pretrain(tmp_path, "--exit-interval 2")
    monkeypatch.setenv("HAS", "3")  # A job that was killed had got this far.
    pretrain(tmp_path)
    expected, logged = train_once(RUN), calls("log")
    losses = [(step, values["lm loss"]) for step, values in logged if "lm loss" in values]
    assert losses == [(step, expected.losses[step - 1]) for step in (1, 2, 4)]
    assert set(logged[0][1]) == {
        *("lm loss", "learning-rate", "batch-size", "loss-scale", "grad-norm"),
        *("samples vs steps", "iteration-time", "throughput"),
    }
    assert logged[2] == [2, {"lm loss validation": expected.evaluations[0].loss}]
    assert logged[-1] == [4, {"lm loss test": expected.evaluations[-1].loss}]
    pretrain(tmp_path, "--load-iteration 2")
    first, second, third = (arguments["id"] for arguments, _ in calls("init"))
    assert first == second != third and calls("finish") == [[0]] * 3


@pytest.mark.slow
def test_post_training_logs_its_own_metrics(tmp_path, calls):
    main(["reward", *rig.command("reward", "--train-iters 1 --eval-iters 1 --wandb-project gpt")])
    keys = {key for _, values in calls("log") for key in values}
    assert {"loss", "accuracy", "loss validation", "accuracy validation"} <= keys


def test_without_a_server_it_logs_offline(tmp_path, calls, monkeypatch, capfd):
    monkeypatch.setenv("IN_INIT", "if 'mode' not in arguments: raise Error('no route')")
    pretrain(tmp_path)
    assert calls("init")[0][0]["mode"] == "offline" and calls("finish") == [[0]]
    assert "Cannot start wandb online (no route)" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("fault", "message"),
    [("1 / 0", "wandb has failed"), ("time.sleep(99)", "not finished in time")],
)
def test_a_fault_neither_ends_nor_holds_the_run(
    tmp_path, calls, monkeypatch, capfd, fault, message
):
    monkeypatch.setenv("IN_LOG", fault)
    monkeypatch.setattr(wandb_run, "_SECONDS_TO_FINISH", 0.5 if "sleep" in fault else 60)
    started = time.monotonic()
    pretrain(tmp_path)
    assert (tmp_path / "run/iter_0000004").is_dir() and time.monotonic() < started + 50
    assert message in "".join(capfd.readouterr())


def test_its_process_outlasts_a_signal_to_the_whole_job(tmp_path, calls, monkeypatch):
    def signal_all(*_):
        while not calls("init"):
            time.sleep(0.01)
        for pid in os.getpid(), calls("init")[0][1]:
            os.kill(pid, signal.SIGTERM)

    monkeypatch.setattr(LogLines, "iteration", signal_all)
    monkeypatch.setattr("atexit.register", lambda *_: None)
    pretrain(tmp_path)
    assert [step for step, _ in calls("log")] == [1, 2] and calls("finish") == [[0]]


def test_a_run_that_fails_is_marked_so(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(LogLines, "iteration", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pretrain(tmp_path)
    assert calls("finish") == [[1]]


def test_a_missing_library_is_named_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(megatron.UserError, match="pip install wandb"):
        pretrain(tmp_path)
    assert not (tmp_path / "run").exists()


def test_a_rollback_starts_a_new_run(calls, tmp_path):
    with planted(not_finite=[3]):
        pretrain(tmp_path, "--max-rollbacks 1 --save-interval 1 --spike-non-finite-iters 1")
    first, second = (arguments["id"] for arguments, _ in calls("init"))
    assert first != second and calls("finish") == [[0], [0]]
    assert [step for step, values in calls("log") if "lm loss" in values] == [1, 2, 3, 2, 3, 4]
