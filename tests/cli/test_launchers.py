"""Real commands, started the ways that users start them."""

import importlib.util
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from megatron.cli import main
from megatron.config.flags.command_line import read_request
from megatron.data.indexed import write_dataset
from tests.data.helpers import refusal, write_gpt2
from tests.harness import ROOT, command, layout

SCRIPT = str(ROOT / "pretrain_gpt.py")
# The command of a public 6.7B run: Megatron-DeepSpeed's issue tracker, December 2022.
REFERENCE = """
    --tensor-model-parallel-size 1 --pipeline-model-parallel-size 2 --num-layers 32
    --hidden-size 4096 --num-attention-heads 32 --seq-length 2048 --max-position-embeddings 2048
    --micro-batch-size 2 --global-batch-size 2048 --train-samples 69_335_938
    --vocab-file vocab.json --merge-file merges.txt --loss-scale 12 --fp16 --seed 42
    --checkpoint-activations --train-tokens 142_000_000_000 --optimizer adam --adam-beta1 0.9
    --adam-beta2 0.95 --adam-eps 1e-8 --lr 1.2e-4 --min-lr 1.2e-5 --lr-decay-style cosine
    --lr-decay-samples 126_953_125 --lr-warmup-samples 183_105 --clip-grad 1.0 --weight-decay 1e-1
    --log-interval 1 --save-interval 300 --eval-interval 300 --tensorboard-dir tensorboard
    --tensorboard-queue-size 5 --log-timers-to-tensorboard --log-batch-size-to-tensorboard
    --log-validation-ppl-to-tensorboard --save checkpoints --data-path merged_german_only
    --split 949,50,1 --data-impl mmap --distributed-backend nccl --deepspeed
    --deepspeed_config ds_config.json --zero-stage 1 --deepspeed-activation-checkpointing
"""
DS_CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "train_batch_size": 2048,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 1},
    "fp16": {
        "enabled": True,
        "loss_scale": 0,
        "loss_scale_window": 500,
        "hysteresis": 2,
        "min_loss_scale": 1,
        "initial_scale_power": 12,
    },
    "steps_per_print": 2000,
    "wall_clock_breakdown": False,
}
SMALLER = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16
    --global-batch-size 8 --train-samples 24 --eval-iters 1
"""


def ranks(size):
    return {"WORLD_SIZE": str(size), "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def heed_signals():
    """A `preexec_fn`, since a job inherits the signals that nohup or a background shell ignores."""
    for number in signal.SIGHUP, signal.SIGINT:
        signal.signal(number, signal.SIG_DFL)


def run(words, cwd=None, **environ):
    environ = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)} | environ
    return subprocess.run(words, cwd=cwd, env=environ, capture_output=True, text=True, timeout=200)


def test_the_reference_command_is_accepted_as_it_stands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ds_config.json").write_text(json.dumps(DS_CONFIG))
    request = read_request(REFERENCE.split(), ranks(16))
    assert str(request.topology) == "TP 1 x PP 2 x DP 8"
    assert request.config.precision.initial_loss_scale == 4096
    assert request.config.model.padded_vocab_size(50257, 1) == 50304


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port PORT",
        "torch.distributed.launch --nproc_per_node 2 --master_addr 127.0.0.1 --master_port PORT",
        "deepspeed.launcher.runner --num_gpus 2 --master_addr 127.0.0.1 --master_port PORT",
    ],
    ids=["torchrun", "launch", "deepspeed"],
)
def test_made_smaller_it_trains_on_two_cpu_ranks(launcher, tmp_path):
    if launcher.startswith("deepspeed") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    write_gpt2(tmp_path)
    write_dataset(tmp_path / "merged_german_only", [range(n % 50, 200) for n in range(2000)])
    (tmp_path / "ds_config.json").write_text(json.dumps(DS_CONFIG | {"train_batch_size": 8}))
    words = f"-m {launcher} {SCRIPT} {REFERENCE} {SMALLER}".replace("PORT", str(free_port()))
    done = run([sys.executable, *words.split()], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"^ iteration .* loss scale: 4096\.0", done.stdout, re.M)) == 3
    for once in "No GPU found", "no effect", "wins: --loss-scale is dynamic", "test loss at":
        assert done.stdout.count(once) == 1
    assert "Warning" not in done.stderr.replace("FutureWarning: The module torch.dist", "")
    assert (tmp_path / "checkpoints/iter_0000003/manifest.json").exists()


@pytest.mark.parametrize("flag", ["--local_rank=0", "--local-rank=0"])
def test_a_launcher_may_put_the_local_rank_before_the_command(flag, capsys):
    main([flag, "pretrain", *command("--train-iters 1 --log-interval 1 --log-level info")])
    assert "lm loss" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["bandwidth", "doctor"])
def test_the_commands_that_examine_a_cluster_read_the_local_rank_too(name, monkeypatch):
    for variable, value in (ranks(2) | {"LOCAL_WORLD_SIZE": "2"}).items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(SystemExit, match="LOCAL_RANK is 2, but must be below"):
        main(["--local_rank=2", name])


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.sh")), ids=lambda p: p.name)
def test_every_example_script_parses_with_no_flag_to_spare(script, tmp_path):
    for launcher in "python", "torchrun":
        (tmp_path / launcher).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (tmp_path / launcher).chmod(0o755)
    words = run([script], PATH=f"{tmp_path}:{os.environ['PATH']}").stdout.splitlines()
    start = next(n for n, word in enumerate(words) if word.endswith("pretrain_gpt.py"))
    assert Path(words[start]).resolve() == Path(SCRIPT)
    assert read_request(words[start + 1 :], ranks(8) if start else {}).notices == ()


@pytest.mark.slow
def test_the_python_example_runs_on_two_stages():
    flags = f"{layout(pp=2)} --train-iters 2 --eval-iters 1"
    done = run([sys.executable, ROOT / "examples/own_layers.py", *flags.split()])
    assert (done.returncode, done.stderr) == (0, "")
    assert "1: blocks.1 to head" in done.stdout and "test loss at" in done.stdout


@pytest.mark.parametrize("flags", ["--data-path nowhere", "--vocab-file none --merge-file none"])
def test_a_missing_file_is_refused_before_any_rendezvous(flags, monkeypatch):
    """The other ranks never start, and nothing listens at the address."""
    for name, value in (ranks(4) | {"RANK": "2", "MASTER_PORT": str(free_port())}).items():
        monkeypatch.setenv(name, value)
    assert re.search("nowhere|none", refusal("pretrain", *command("--train-iters 1", flags)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "when", ["--hiden 3", "--data-path nowhere", "--metrics-file /dev/null/metrics"]
)
def test_several_ranks_fail_with_one_message(when):
    flags = command("--train-iters 1", when)
    alone = run([sys.executable, SCRIPT, *flags, "--nproc", "4"])
    assert alone.returncode == 1 and re.fullmatch(r"megatron: error: .*\n", alone.stderr)
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-port {free_port()}"
    launched = run([sys.executable, *launcher.split(), SCRIPT, *flags])
    assert launched.returncode and launched.stderr.count(alone.stderr) == 1


def test_nproc_ignores_another_megatron_in_the_working_directory(tmp_path):
    (tmp_path / "megatron").mkdir()
    (tmp_path / "megatron/__init__.py").write_text("raise SystemExit('the wrong one')")
    done = run([sys.executable, SCRIPT, *command("--train-iters 1 --nproc 2")], cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_reader_that_leaves_ends_the_run_quietly():
    flags = command("--train-iters 100000 --log-interval 1 --nproc 2")
    done = run(
        ["bash", "-c", '"$@" | head -1; exit ${PIPESTATUS[0]}', "-", sys.executable, SCRIPT, *flags]
    )
    assert (done.returncode, done.stderr) == (141, "")


def descendants(pid):
    children = [
        int(c)
        for path in Path(f"/proc/{pid}/task").glob("*/children")
        for c in path.read_text().split()
    ]
    return [each for child in children for each in (child, *descendants(child))]


def is_running(pid):
    try:
        return " Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        ("rank", signal.SIGKILL, 1, "megatron: error: rank 1 was killed by SIGKILL.*memory.*\n"),
        ("parent", signal.SIGINT, 130, ""),
        ("parent", signal.SIGKILL, -9, ""),
    ],
)
def test_no_rank_outlives_the_job(victim, number, status, message):
    flags = command("--train-iters 100000 --log-interval 1", layout(pp=2))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, SCRIPT, *flags], preexec_fn=heed_signals, **pipes
    ) as job:
        assert job.stdout.readline().startswith(" iteration"), shlex.join(flags)
        family = descendants(job.pid)
        os.kill(max(family) if victim == "rank" else job.pid, number)
        _, errors = job.communicate(timeout=60)
    assert job.returncode == status and re.fullmatch(message, errors)
    deadline = time.monotonic() + 30
    while any(map(is_running, family)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
