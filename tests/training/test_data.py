"""The data as the trainer sees it, on several ranks and across resumes."""

import hashlib
import json
import multiprocessing
import time

import numpy as np
import pytest

from megatron import UserError
from megatron.cli import main
from megatron.config.flags.command_line import read_request
from megatron.data.indexed import write_dataset
from megatron.launch.local_ranks import launch
from megatron.training import algorithm
from megatron.training.job import prepare, run_job
from megatron.training.loop import Trainer
from megatron.training.loop import train as train_rank
from megatron.training.replay import Replay
from tests.harness import command, layout, on_ranks, train


def samples_trained_on(job, world):
    trainer, seen = Trainer(job, world), {}
    compute = trainer.engine.compute_gradients

    def spy(batches):
        for batch in batches:
            for row, (tokens, labels) in enumerate(zip(batch.tokens, batch.labels, strict=True)):
                key = trainer.counters.iteration + 1, batch.first_sample + row
                seen[key] = [*tokens.tolist(), int(labels[-1])]
        return compute(batches)

    trainer.engine.compute_gradients = spy
    trainer.run()
    return seen


def batches_trained_on(*flags):
    seen = {
        key: ids for of_rank in on_ranks(samples_trained_on, *flags) for key, ids in of_rank.items()
    }
    batches = {}
    for iteration, position in sorted(seen):
        batches.setdefault(iteration, []).append(seen[iteration, position])
    return batches


def test_it_trains_on_megatrons_dataset_in_megatrons_order(megatron_data, monkeypatch):
    monkeypatch.chdir(megatron_data)
    case = json.loads((megatron_data / "golden.json").read_text())["cases"][0]
    flags = f"""
        {case["flags"]} --vocab-file gpt2-tiny-vocab.json --merge-file gpt2-tiny-merges.txt
        --max-position-embeddings 128 --num-layers 1 --exit-interval 25 --lr 1e-2
    """
    batches = batches_trained_on(flags, layout(dp=2))
    content = np.array(list(batches.values()), "<i8").tobytes()
    assert hashlib.sha256(content).hexdigest() == case["train"]["sha256_first_200"]
    losses = train(flags).losses
    assert losses[0] == pytest.approx(np.log(5000), abs=0.05) and losses[-1] < 7.6


def test_golden_flags_give_the_golden_targets(megatron_data, monkeypatch):
    asked = []
    monkeypatch.setattr(algorithm, "open_corpus", lambda *_, targets, **__: asked.append(targets))
    monkeypatch.setattr(algorithm, "check_files", lambda *_: None)
    cases = json.loads((megatron_data / "golden.json").read_text())["cases"]
    for case in cases:
        flags = command("--max-position-embeddings 4096 --eval-iters 100", case["flags"])
        Replay.open(read_request(flags, {}))
    assert [list(each) for each in asked] == [case["target_samples"] for case in cases]


@pytest.mark.parametrize("loader", ["single", "cyclic"])
def test_samples_prints_what_was_trained_on_through_skips_ramps_and_resumes(
    loader, tmp_path, capsys
):
    """Pitfall: missing spike tooling."""
    run = f"""
        --train-samples 80 --rampup-batch-size 2 2 24 --micro-batch-size 1
        --dataloader-type {loader} --save {tmp_path} --load {tmp_path} --lr-warmup-samples 4
    """
    trained = batches_trained_on(run, layout(dp=2), "--exit-interval 3")
    trained |= batches_trained_on(run, "--exit-interval 4 --skip-train-iteration-range 4-5")
    trained |= batches_trained_on(run, "--exit-interval 8 --skip-train-iteration-range 4-5")
    assert [len(batch) for batch in trained.values()] == [2, 2, 2, 4, 6, 6, 8, 8]
    for iteration, batch in trained.items():
        main(["samples", *command(run, f"--iteration {iteration} --json")])
        assert json.loads(capsys.readouterr().out) == batch


def test_a_run_keeps_its_sample_order_without_the_flag(tmp_path, capsys):
    write_dataset(tmp_path / "a", [range(n, n + 30) for n in range(60)])
    data = f"--data-path {tmp_path}/a {tmp_path}/a --split 1 --train-iters 90 --num-layers 1"
    run = f"{data} --save {tmp_path} --load {tmp_path}"

    def second_batch(*flags):
        capsys.readouterr()
        main(["samples", *command(*flags, "--iteration 2 --json")])
        return json.loads(capsys.readouterr().out)

    train(run, "--sample-order core --exit-interval 1")
    assert not prepare(read_request(command(run), {})).resume.changes
    assert second_batch(run) == second_batch(data, "--sample-order core") != second_batch(data)
    with pytest.raises(UserError, match="Use --sample-order core"):
        train(run, "--sample-order legacy")


def test_samples_needs_none_of_the_jobs_ranks_and_prints_text(capsys):
    flags = command(
        "--train-iters 3 --tensor-model-parallel-size 4 --pipeline-model-parallel-size 2"
    )
    main(["samples", *flags, "--iteration", "2"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "----- iteration 2, sample 8 -----" and len(lines) == 16
    with pytest.raises(SystemExit, match="the run ends with 3"):
        main(["samples", *flags, "--iteration", "4"])


def test_reweighting_a_blend_continues_each_source(tmp_path):
    """Pitfall: layout-bound data position. A sample's first id names its source and its place."""
    for source in range(3):
        write_dataset(tmp_path / f"s{source}", [range(source * 3000, source * 3000 + 2000)])
    run = f"--vocab-size 9000 --num-layers 1 --save {tmp_path} --load {tmp_path} --split 1"
    blend = f"--data-path {{}} {tmp_path}/s0 1 {tmp_path}/s1"
    before = batches_trained_on(run, blend.format(1), "--train-iters 4", layout(dp=2))
    after = batches_trained_on(run, blend.format(2), f"1 {tmp_path}/s2 --train-iters 8")
    firsts = [[ids[0] for batch in part.values() for ids in batch] for part in (before, after)]
    assert [np.bincount(np.array(each) // 3000).tolist() for each in firsts] == [
        [16, 16],
        [16, 8, 8],
    ]
    alone = batches_trained_on(f"--vocab-size 9000 --train-data-path {tmp_path}/s0 --train-iters 4")
    of_first_source = [first for first in firsts[0] + firsts[1] if first < 3000]
    assert of_first_source == [ids[0] for batch in alone.values() for ids in batch]


@pytest.mark.parametrize("stray", [101, 500])
def test_an_id_beyond_the_vocabulary_gets_one_refusal_on_every_layout(stray, tmp_path):
    """Pitfall: data/tokenizer mismatch."""
    write_dataset(tmp_path / "data", [[1] * 70 + [stray] + [1] * 58])
    messages = set()
    for ranks in layout(), layout(tp=2), layout(dp=2):
        with pytest.raises(UserError, match=str(stray)) as refusal:
            train(
                f"--train-iters 1 --train-data-path {tmp_path}/data --pad-vocab-size-to 512", ranks
            )
        messages.add(str(refusal.value))
    assert len(messages) == 1


class SlowToIndex(algorithm.Recipe):
    def open_data(self, *arguments):
        if multiprocessing.current_process().name == "rank 0":
            time.sleep(3)
        return super().open_data(*arguments)


def with_a_slow_index_builder(request):
    run_job(request, train_rank, recipe=SlowToIndex())


def test_a_slow_index_build_outlasts_the_collective_time_out(tmp_path):
    """Pitfall: start-up time-out."""
    flags = f"--train-iters 1 {layout(dp=2)} --distributed-timeout-minutes 0.04 --save {tmp_path}"
    launch(read_request(command(flags), {}), with_a_slow_index_builder)
    assert (tmp_path / "iter_0000001").is_dir()


def index_line(job, world):
    return next(line for line in job.corpus.describe() if line.startswith("indexes"))


def test_ranks_build_each_index_once_between_them(tmp_path):
    for number in range(40):
        write_dataset(tmp_path / f"{number}", [[number] * 200])
    data = "--train-data-path", *(tmp_path / f"{number}" for number in range(40))
    cache = f"--data-cache-path {tmp_path}/cache"
    lines = on_ranks(index_line, "--train-iters 20", layout(dp=2), cache, *data)
    assert sum(int(line.split()[1]) for line in lines) == 40
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".index"] * 40


def test_index_fails_if_it_cannot_store_them():
    with pytest.raises(SystemExit, match="cannot store the indexes"):
        main(["index", *command("--train-iters 5 --data-cache-path /dev/null/cache")])


def test_indexes_built_ahead_are_the_ones_that_the_job_uses(tmp_path):
    flags = f"--train-iters 5 --eval-iters 1 --data-cache-path {tmp_path}"
    main(["index", *command(flags)])
    built = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    train(flags, layout(dp=2))
    assert built and built == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
