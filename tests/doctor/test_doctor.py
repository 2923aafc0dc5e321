"""`megatron doctor` on a CPU, with the C++ kernels."""

import getpass
import json
import os
import signal
import socket
import sys
import timeit
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from megatron.cli import main
from megatron.config.launch import Launch
from megatron.config.notices import log
from megatron.doctor import examination, kernels, training
from megatron.doctor.bench import Bench
from megatron.doctor.examination import Findings, Setup
from megatron.doctor.report import Report, without_private
from megatron.kernels import AdamStep, cpu, dispatch
from megatron.kernels.check import KERNELS, Call

SETUP = Setup("cpu", Launch())
run_part = examination._run_part


def briefly_on_one_thread(*arguments):
    """Beside other tests, threads that wait for each other would take minutes."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    # The rates need only exist, so the cases are small and each is timed once.
    Bench.seconds = lambda self, work, calls: timeit.timeit(work, number=1)
    kernels._WIDTHS_ON_CPU = "--hidden-size 64 --num-attention-heads 1 --vocab-size 200"
    training._ON_CPU += " --global-batch-size 4"
    training._WARM_UP, training._MOST_TIMED = 1, 2
    run_part(*arguments)


def test_a_whole_examination(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(examination, "_run_part", briefly_on_one_thread)
    main(["doctor", "--device", "cpu", "--report", str(tmp_path / "report.json")])
    printed, text = capsys.readouterr().out, (tmp_path / "report.json").read_text()
    report = json.loads(text)
    assert (report["version"], report["ok"], report["problems"]) == (1, True, [])
    assert report["versions"]["torch"] == torch.__version__
    assert set(KERNELS) <= set(report["kernels"])
    for name, kernel in report["kernels"].items():
        assert kernel["passed"] and kernel["error"] < 1e-3 and kernel["gb_per_second"] > 0
        assert name in printed
    training = report["training"]
    assert 0.8 < training["peak_bytes"] / training["planned_peak_bytes"] < 3
    assert (
        0 < training["loss"] < 9.1 and f"{training['tokens_per_second']:,.0f} tokens/s" in printed
    )
    assert printed.endswith("All is well.\n") and text == without_private(text)
    with pytest.raises(SystemExit, match="the report of a CPU"):
        main(["plan", "--calibration", str(tmp_path / "report.json"), *PLAN.split()])


PLAN = """--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 8 --vocab-size 100
    --max-position-embeddings 8 --micro-batch-size 1 --train-iters 1 --lr 1e-4"""


def crash(setup):
    os.kill(os.getpid(), signal.SIGKILL)


def fail(setup):
    raise RuntimeError(f"no {Path.home()}/secret/file")


def hang(setup):
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    signal.pause()


def warn(setup):
    log.warning("It is usual.")
    log.warning("It is wrong.")
    return {"block_seconds": float("nan"), "notices": ["It is usual."]}


def with_planted_parts(part, *arguments):
    planted = {"rates": crash, "kernels": fail, "training": hang, "host": warn}
    if part in planted:
        sys.modules[f"megatron.doctor.{part}"] = SimpleNamespace(examine=planted[part])
    run_part(part, *arguments)


def test_parts_that_fail_are_reported_and_the_rest_go_on(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(examination, "_run_part", with_planted_parts)
    with pytest.raises(SystemExit, match=r"problems.*: rates, kernels, training, host"):
        main(["doctor", "--device", "cpu", "--report", str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    assert not report["ok"] and report["versions"] and report["host"] == {"block_seconds": None}
    assert report["rates"] is report["kernels"] is report["training"] is None
    killed, raised, late, warned = report["problems"]
    assert "killed by SIGKILL" in killed
    assert (
        raised.endswith("RuntimeError: no <path>") and '"megatron/doctor/examination.py"' in raised
    )
    assert (late, warned) == ("training: it did not end within 400 s.", "host: It is wrong.")
    assert capsys.readouterr().out.count("PROBLEM") == 4


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_or_a_bad_path_ends_it_at_once(tmp_path, capsys):
    with pytest.raises(SystemExit, match="sees no GPU"):
        main(["doctor", "--device", "cuda"])
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="A folder belongs there"):
        main(["doctor", "--report", str(tmp_path / "file/report.json")])
    assert capsys.readouterr().out == ""


def test_under_a_launcher_a_later_rank_prints_one_line_and_writes_nothing(
    tmp_path, capsys, monkeypatch
):
    launcher = {"WORLD_SIZE": "4", "RANK": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in launcher.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(examination, "PARTS", ["device"])
    main(["doctor", "--device", "cpu", "--report", str(tmp_path / "report.json")])
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(f"rank 3 on {socket.gethostname()}: ") and not any(tmp_path.iterdir())


def test_a_wrong_kernel_is_a_problem_and_gets_no_rate(monkeypatch):
    x, warnings = torch.ones(8, 8), []
    calls = [Call("sum_of_squares", (x.flatten(),), {}), Call("log_sum_exp", (x, 8), {})]
    monkeypatch.setattr(kernels, "_calls", lambda bench: calls * 2)
    monkeypatch.setattr(log, "warning", warnings.append)
    monkeypatch.setattr("megatron.doctor.bench.activate", lambda *arguments: None)
    wrong = {"log_sum_exp": lambda x, columns: torch.zeros(8)}
    with dispatch.substituted(x.device, SimpleNamespace(**vars(cpu) | wrong)):
        facts = kernels.examine(SETUP)
    assert facts["log_sum_exp"] == {"passed": False, "error": 0.5, "gb_per_second": None}
    assert facts["sum_of_squares"]["passed"]
    assert warnings == ["log_sum_exp differs from PyTorch's by 5.0e-01"]


def test_the_bytes_that_a_kernel_must_move():
    random = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    state = [random(100) for _ in range(4)]
    step = AdamStep(3, 0.5, 0.9, 0.95, 1e-8, 0.1, 1)
    adam = Call("adamw", (*state, torch.zeros(100).half(), step), {})
    assert kernels.bytes_moved(adam) == 100 * (4 * 4 + 3 * 4 + 2)
    norm = Call("norm_forward", (random(10, 8).half(), random(8).half(), None, 1e-5, False), {})
    assert kernels.bytes_moved(norm) == 2 * 10 * 8 * 2 + 8 * 2 + 10 * 4


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("['/usr/bin/gcc', '-I/home/a b/inc', '-L/opt/x']", "['<path>', '-I<path>', '-L<path>']"),
        ("ada on gpu7.lab.org, or gpu7: ~/x", "<name> on <name>, or <name>: <path>"),
        ('File "/srv/megatron/ada/venv/torch/nn/x.py"', 'File "torch/nn/x.py"'),
        ('File "/srv/megatron/ada/run.py"', 'File "megatron/<name>/run.py"'),
        ("adamw moves 3 GB/s, and/or 1 / 2", "adamw moves 3 GB/s, and/or 1 / 2"),
    ],
)
def test_nothing_private_reaches_the_file(text, shown, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu7.lab.org")
    monkeypatch.setenv("HOME", "/home/a b")
    report = Report()
    report.add(Findings("host", None, [text], []))
    assert json.loads(report.to_json())["problems"] == [f"host: {shown}"]
