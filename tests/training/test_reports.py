import dataclasses
import json
import os
import pty
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

import megatron
from megatron.config.flags.command_line import read_request
from megatron.optim.optimizer import StepStats
from megatron.training.job import prepare
from megatron.training.reports import Iteration
from megatron.training.reports.log_lines import LogLines
from megatron.training.reports.stale import folder_for_restart, noting_last_iteration
from megatron.training.reports.throughput import megatron_flops_per_sample
from tests.harness import ROOT, command, corpus, train

LINE = re.compile(
    r" iteration {8}\d/ {7}4 \| consumed samples: {11}\d\d \| consumed tokens: {10}\d{3} \| "
    r"elapsed time per iteration \(s\): \d+\.\d\d \| learning rate: 1\.000E-03 \| "
    r"global batch size: {5}8 \| lm loss: (\d\.\d{6}E\+00) \|( loss scale: 64\.0 \|)? "
    r"grad norm: \d+\.\d{3} \|( num zeros: \d+\.0 \| params norm: \d+\.\d{3} \|)? "
    r"number of skipped iterations: {3}0 \| number of nan iterations: {3}0 \| "
    r"samples per second: \d+\.\d{3} \| TFLOPs: \d+\.\d\d \|"
)


def pretrain(capsys, *flags):
    megatron.pretrain(command("--train-iters 4 --log-level info", *flags))
    return capsys.readouterr().out.splitlines()


def test_log_lines_have_the_references_format_and_interval_means(capsys):
    lines = pretrain(capsys, "--log-interval 2 --eval-iters 1 --eval-interval 3")
    matches = [LINE.fullmatch(line) for line in lines if line.startswith(" iteration")]
    losses = train("--train-iters 4").losses
    means = [sum(losses[:2]) / 2, sum(losses[2:]) / 2]
    assert [float(match[1]) for match in matches] == pytest.approx(means)
    assert not any(match[2] or match[3] for match in matches)

    places = [number for number, line in enumerate(lines) if " loss at " in line]
    assert [lines[number].split(" |")[0] for number in places] == [
        "valid loss at iteration 3",
        "valid loss at the end of training for val data",
        "test loss at the end of training for test data",
    ]
    for above, line, below in (lines[number - 1 : number + 2] for number in places):
        assert above == below == "-" * (len(line) + 1)
        assert re.search(
            r"\| lm loss value: \d\.\d{6}E\+00 \| lm loss PPL: \d\.\d{6}E\+0\d \| $", line
        )


def test_optional_fields(capsys):
    flags = "--fp16 --loss-scale 64 --log-params-norm --log-num-zeros-in-grad --log-interval 4"
    assert all(LINE.fullmatch(pretrain(capsys, flags)[-1]).groups())


def test_overflows_are_counted_and_stay_valid_json(capsys, tmp_path):
    flags = f"--fp16 --log-interval 4 --metrics-file {tmp_path}/m"
    assert "loss scale: 536870912.0 | grad norm: nan" in (line := pretrain(capsys, flags)[-1])
    assert "skipped iterations:   4 | number of nan iterations:   0" in line
    assert json.loads((tmp_path / "m").read_text().splitlines()[0])["grad_norm"] is None


def test_the_summary_is_short_and_says_once_that_there_is_no_gpu(capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    lines = pretrain(capsys, "--device auto --distributed-backend nccl --data-impl mmap")
    assert lines[:3] == [
        "No GPU found: running on CPU, with Gloo.",
        "These have no effect here: --data-impl",
        "model   54,624 parameters: 4 layers, hidden 32, 4 heads, vocabulary 101",
    ]
    assert len(lines) < 12
    assert pretrain(capsys, "--log-level error") == []


@pytest.mark.parametrize(
    ("flags", "update"),
    [
        ("", "AdamW"),
        ("--optimizer sgd", "SGD"),
        ("--optimizer muon", "Muon for matrix weights, AdamW for the rest"),
        ("--optimizer-cpu-offload", "AdamW, offloaded to the host"),
    ],
)
def test_the_summary_names_the_optimizer(capsys, flags, update):
    assert f"update  {update}" in pretrain(capsys, flags)


def test_the_metrics_file_is_appended_to(capsys, tmp_path):
    path = tmp_path / "logs/metrics.jsonl"
    for _ in range(2):
        pretrain(
            capsys, f"--metrics-file {path} --save {tmp_path} --load {tmp_path} --exit-interval 2"
        )
    rows, run = (
        [json.loads(line) for line in path.read_text().splitlines()],
        train("--train-iters 4"),
    )
    assert [(row["iteration"], row["consumed_samples"]) for row in rows] == [
        (n, 8 * n) for n in (1, 2, 3, 4)
    ]
    assert [(row["loss"], row["grad_norm"]) for row in rows] == list(
        zip(run.losses, run.norms, strict=True)
    )
    for row in rows:
        assert row["tokens_per_second"] * row["seconds"] == pytest.approx(128)
        assert row["learning_rate"] == 1e-3 and row["peak_memory_bytes"] > 10**8


def events_of(capsys, folder, *flags):
    pretrain(capsys, f"--tensorboard-dir {folder} --eval-iters 1", *flags)
    return EventAccumulator(str(folder)).Reload()


def test_tensorboard_has_the_references_tags(capsys, tmp_path):
    events = events_of(
        capsys,
        tmp_path / "all",
        "--log-timers-to-tensorboard --log-batch-size-to-tensorboard --log-params-norm",
        "--log-validation-ppl-to-tensorboard --log-num-zeros-in-grad --tensorboard-log-interval 2",
    )
    axes = ["", " vs samples", " vs tokens", " vs gigaflos (without embeddings)"]
    twice = "learning-rate", "loss-scale", "grad-norm", "num-zeros", "params-norm", "iteration-time"
    assert set(events.Tags()["scalars"]) == {
        *(f"lm-loss-training/lm loss{axis}" for axis in axes),
        *(
            f"lm-loss-validation/{name}/lm loss validation{ppl}{axis}"
            for name in ("valid", "test")
            for ppl in ("", " ppl")
            for axis in axes
        ),
        *(f"{name}/{name}{axis}" for name in twice for axis in axes[:3]),
        *(f"batch-size/batch-size{axis}" for axis in axes[:2]),
        *(
            f"iteration-time/{unit} per second{of}"
            for unit in ("samples", "tokens")
            for of in ("", " per replica")
        ),
        *(f"steps-vs-{unit}/y=steps,x={unit}" for unit in ("samples", "tokens")),
        *(f"steps-vs-{unit}/y={unit},x=steps" for unit in ("samples", "tokens")),
        *(f"time/{name}-time" for name in ("batch-generator", "forward-backward", "optimizer")),
        *("time/least-busy-rank-time", "time/busiest-rank-time", "time/busiest-rank"),
        "iteration-time/TFLOPs per gpu (estimated)",
        "iteration-time/world_size",
    }
    points = events.Scalars("lm-loss-training/lm loss vs tokens")
    assert [point.step for point in points] == [256, 512]
    assert [point.value for point in points] == pytest.approx(train("--train-iters 4").losses[1::2])
    assert "hidden_size/text_summary" in events.Tags()["tensors"]

    off = "--no-log-learnig-rate-to-tensorboard --no-log-loss-scale-to-tensorboard"
    few = events_of(capsys, tmp_path / "few", off).Tags()["scalars"]
    assert not [tag for tag in few if re.search("learning|scale|ppl|batch|second|zeros", tag)]


def test_only_a_start_that_may_repeat_iterations_is_another_tensorboard_run(capsys, tmp_path):
    board = tmp_path / "board"
    flags = f"--tensorboard-dir {board} --save {tmp_path} --load {tmp_path} --exit-interval 1"
    for start in range(4):
        if start == 2:
            (board / "last-iteration.txt").unlink()  # A kill leaves none.
        told = any("restart-1" in line for line in pretrain(capsys, flags))
        assert told == (start == 2)
    runs = EventMultiplexer().AddRunsFromDirectory(str(board)).Reload()
    for tag, unit in ("lm-loss-training/lm loss", 1), ("lm-loss-training/lm loss vs samples", 8):
        shown = {run: [each.step / unit for each in runs.Scalars(run, tag)] for run in runs.Runs()}
        assert shown == {".": [1, 2], "restart-1": [3, 4]}


def test_a_start_that_is_killed_leaves_no_earlier_starts_last_iteration(tmp_path):
    (tmp_path / "events.out.tfevents.1").touch()
    with noting_last_iteration(tmp_path, 5):
        pass
    assert folder_for_restart(tmp_path, 5) == tmp_path
    with noting_last_iteration(tmp_path, 5):
        assert folder_for_restart(tmp_path, 5) == tmp_path / "restart-1"


def test_named_groups_are_evaluated_each_on_its_own(capsys, tmp_path):
    groups = {"early": f"1 0.8:0.9 {corpus()}", "late": f"1 0.9:1 {corpus()}"}
    quoted = " ".join(f'"{name}: {parts}"' for name, parts in groups.items())
    (tmp_path / "groups").write_text(quoted + "\n")
    flags = f"--train-iters 1 --eval-iters 2 --train-weighted-split-paths 'all: 1 0:0.8 {corpus()}'"
    both = train(flags, f"--valid-weighted-split-paths-path {tmp_path}/groups").evaluations
    alone = train(flags, f"--valid-weighted-split-paths 'late: {groups['late']}'").evaluations
    assert [each.name for each in both] == ["early", "late"]
    assert both[0].loss != both[1].loss == alone[0].loss


def test_settings_and_a_profile_are_written_on_request(capsys, tmp_path):
    lines = pretrain(capsys, f"--log-path {tmp_path} --profile {tmp_path}/traces")
    assert f"Wrote each rank's trace of iteration 3 to {tmp_path}/traces." in lines
    assert "--hidden-size 32\n" in next(tmp_path.glob("args_*.txt")).read_text()
    events = json.loads((tmp_path / "traces/rank_00000.json").read_text())["traceEvents"]
    counts = Counter(event["name"] for event in events)
    names = "batch-generator", "forward", "_CrossEntropy", "backward", "optimizer"
    assert [counts[name] for name in names] == [1, 4, 4, 4, 1]


def test_a_run_that_stops_before_its_trace_says_so(capsys, tmp_path):
    lines = pretrain(capsys, f"--profile {tmp_path} --exit-interval 2")
    assert any("--profile wrote nothing" in line for line in lines)
    assert not any(tmp_path.iterdir())


def test_mfu_is_the_models_flops_over_the_cards_peak(capsys, monkeypatch):
    job = prepare(read_request(command("--train-iters 1 --bf16"), {}))
    job = dataclasses.replace(job, hardware=job.hardware._replace(device=torch.device("cuda")))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100 80GB HBM3")
    model, length = job.config.model, job.config.batch.seq_length
    block = 24 * model.hidden_size**2 + 2 * length * model.hidden_size
    head = 2 * model.hidden_size * job.tokenizer.vocab_size
    seconds = 8 * length * 3 * (model.num_layers * block + head) / (0.4 * 989e12)
    record = Iteration(
        100, 8, 8, length, StepStats(1, 1, None), 0, None, None, seconds, {}, {}, [], 0
    )
    LogLines(job).iteration(record)
    assert capsys.readouterr().out.endswith("MFU: 40.0% |\n")


def test_tflops_are_those_of_the_reference_run():
    flags = """
        --num-layers 32 --hidden-size 4096 --seq-length 2048 --max-position-embeddings 2048
        --make-vocab-size-divisible-by 128 --checkpoint-activations --train-iters 1
    """
    flops = 2048 * megatron_flops_per_sample(read_request(command(flags), {}).config, 50257)
    assert flops / 108.55 / 16 / 1e12 == pytest.approx(137.82, abs=0.01)


def shown_on_a_terminal(**variables):
    ours, theirs = pty.openpty()
    script = [
        sys.executable,
        ROOT / "pretrain_gpt.py",
        *command("--train-iters 4 --log-interval 4"),
    ]
    environ = os.environ | {"TERM": "xterm", "COLUMNS": "100"} | variables
    with subprocess.Popen(script, stdout=theirs, env=environ), os.fdopen(ours, "rb", 0) as terminal:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # the other side has closed
            while True:
                shown += terminal.read(4096)
    return shown.decode()


def test_the_terminal_that_open_mpi_feigns_gets_no_progress_bar():
    shown = shown_on_a_terminal(OMPI_COMM_WORLD_RANK="0")
    assert LINE.search(shown) and "\x1b" not in shown


def test_a_terminal_gets_a_progress_bar_and_whole_log_lines():
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown_on_a_terminal())
    assert re.search(r"4/4 .* loss \d\.\d{3} +[\d,]+ tokens/s \d:\d\d:\d\d", text)
    assert LINE.search(text)
