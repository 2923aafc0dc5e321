"""Rollbacks after planted bad batches. The reference is a run that skips them by flag."""

import contextlib
import json
import random
import shutil
import time
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron import UserError
from megatron.cli import main
from megatron.config.run import CheckpointConfig
from megatron.launch.watchdog import Watchdog
from megatron.training import loop, spikes
from megatron.training.batches import BatchReader
from megatron.training.job import TrainingJob
from tests.harness import command, layout, on_ranks, train_once
from tests.posttrain import rig

RUN = "--num-layers 1 --train-iters 14 --lr 1e-2 --micro-batch-size 4"
WATCH = "--save-interval 2 --spike-window 4 --spike-margin 2 --max-rollbacks 1"
WATCH += " --spike-sigmas 1 --spike-min-rise 0.2"
SPIKE = "the loss of iteration 11 was"


class Killed(BaseException):
    pass


@contextlib.contextmanager
def planted(rare=(), not_finite=()):
    """Spoils batches, which are numbered as in a run that skips none."""
    cut = BatchReader._micro_batches

    def spoiled(self, text, samples):
        number = samples.start // 8 + 1
        if number in rare:
            text = text.index_fill(-1, torch.arange(1, 17, 2), 99)  # The corpus lacks this id.
        batches = cut(self, text, samples)
        if number in not_finite:
            batches[0].loss_mask.fill_(torch.nan)
        return batches

    with mock.patch.object(BatchReader, "_micro_batches", spoiled):
        yield


def flags_for(folder):
    return f"{RUN} {WATCH} --save {folder} --load {folder} --metrics-file {folder}/metrics.jsonl"


def train_on_planted(job, world, **bad):
    with planted(**bad):
        loop.train(job, world)


def run(folder, more="", **bad):
    on_ranks(partial(train_on_planted, **bad), flags_for(folder), more)
    return losses(folder)


def losses(folder):
    return [json.loads(row)["loss"] for row in (folder / "metrics.jsonl").read_text().splitlines()]


def by_flag(skipped):
    return train_once(RUN, f"--skip-train-iteration-range {skipped}").losses


def held(folder):
    return sorted(int(path.name[5:12]) for path in folder.glob("iter_*"))


def printed(capsys, *argv):
    capsys.readouterr()
    main(list(map(str, argv)))
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pristine")
    run(folder, "--exit-interval 10 --keep-last 1")
    return folder


@pytest.fixture
def folder(pristine, tmp_path):
    """A run that has stopped just before batch 11."""
    return shutil.copytree(pristine, tmp_path / "run")


def test_the_run_equals_one_that_skipped_those_batches_from_the_start(tmp_path, capsys):
    more = f"--save {tmp_path} --tensorboard-dir {tmp_path}/board --log-level warning"
    flags = f"{RUN} {WATCH} {more} --metrics-file {tmp_path}/metrics.jsonl"  # It needs no --load.
    on_ranks(partial(train_on_planted, rare=[11]), flags)
    assert losses(tmp_path) == by_flag("9-13")
    said = "".join(capsys.readouterr())
    assert said.count(f"Rollback 1 of 1: {SPIKE}") == 1
    assert "went back to iteration 8, and skips samples 64 to 103" in said
    assert (held(tmp_path), held(tmp_path / "set-aside")) == ([2, 4, 6, 8, 10, 12, 14], [10])
    stale = (tmp_path / "metrics.jsonl.superseded").read_text().splitlines()
    assert [json.loads(row)["iteration"] for row in stale] == [9, 10, 11]
    events = EventAccumulator(str(tmp_path / "board/restart-1")).Reload()
    values = [each.value for each in events.Scalars("lm-loss-training/lm loss")]
    assert values == pytest.approx(by_flag("9-13")[8:])

    alone = shutil.copytree(tmp_path / "iter_0000014", tmp_path / "elsewhere/iter_0000014")
    assert SPIKE in printed(capsys, "inspect", alone)


def test_pruning_spares_what_a_rollback_needs_and_a_resumed_run_remembers_its_losses(folder):
    assert held(folder) == [8, 10]
    assert run(folder, "--keep-last 1", rare=[11]) == by_flag("9-13")
    assert held(folder) == [12, 14]


def test_a_rollback_outlasts_a_kill_before_the_next_save(folder, capsys):
    with mock.patch.object(loop, "prepared_again", side_effect=Killed), pytest.raises(Killed):
        run(folder, rare=[11])
    assert SPIKE in printed(capsys, "inspect", folder)
    shown, expected = (
        printed(capsys, "samples", *command(flags, "--iteration 9 --json"))
        for flags in (flags_for(folder), f"{RUN} --skip-train-iteration-range 9-13")
    )
    assert shown == expected
    resumed = run(folder, "--micro-batch-size 2 --log-level warning", rare=[11])
    assert resumed == pytest.approx(by_flag("9-13"), rel=1e-4)
    assert "Rollback 1 skips samples 64 to 103." in "".join(capsys.readouterr())


@pytest.mark.parametrize("loads", [False, True])
def test_samples_follows_a_run_that_does_not_load_its_own_folder(loads, pristine, tmp_path, capsys):
    flags = f"{RUN} {WATCH} --save {tmp_path}" + f" --load {pristine}/iter_0000008" * loads
    on_ranks(partial(train_on_planted, rare=[13]), flags)
    shown, expected = (
        printed(capsys, "samples", *command(each, "--iteration 11 --json"))
        for each in (flags, f"{RUN} --skip-train-iteration-range 11-15")
    )
    assert shown == expected


@pytest.mark.slow
def test_indexes_after_a_rollback_may_outlast_the_time_out(folder):
    def slowly(job):
        time.sleep(4 * bool(job.batch_schedule.rollbacks))
        return open_corpus(job)

    open_corpus = TrainingJob.corpus.func
    with (
        mock.patch.object(TrainingJob.corpus, "func", slowly),
        mock.patch.object(Watchdog, "_end_job") as ended,
    ):
        run(folder, "--distributed-timeout-minutes 0.04", rare=[11])
    assert not ended.called and held(folder)[-1] == 14


def test_a_job_that_has_lost_its_folder_moves_nothing_aside(folder):
    build = loop.Trainer.__init__

    def taken_over(*args, **kwargs):
        build(*args, **kwargs)
        (lease,) = folder.glob("*.lease")
        lease.rename(lease.with_suffix(".ended"))

    with (
        mock.patch.object(loop.Trainer, "__init__", taken_over),
        pytest.raises(UserError, match="another job took over"),
    ):
        run(folder, rare=[11])
    assert held(folder) == [8, 10] and not (folder / "rollbacks.json").exists()


def test_a_kill_before_the_record_leaves_a_run_that_decides_again(folder):
    with mock.patch.object(spikes, "record_rollbacks", side_effect=Killed), pytest.raises(Killed):
        run(folder, rare=[11])
    assert run(folder, rare=[11]) == by_flag("9-13")


@pytest.mark.parametrize(
    "ranks",
    [layout(dp=2), pytest.param(layout(tp=2, dp=2) + " --zero-stage 1", marks=pytest.mark.slow)],
)
def test_another_layout_makes_the_same_rollback(folder, ranks):
    assert run(folder, ranks, rare=[11]) == pytest.approx(by_flag("9-13"), rel=1e-4)


def test_the_bound_counts_across_jobs_and_a_second_skip_adds_to_the_first(folder):
    for _ in range(2):  # Batch 15 has become that of iteration 10.
        with pytest.raises(UserError, match=r"iteration 10 was .* 1 rollback .*-iteration 8,"):
            run(folder, rare=[11, 15])
    assert run(folder, "--max-rollbacks 2", rare=[11, 15]) == by_flag("9-17")


def test_only_a_row_of_non_finite_steps_counts(folder):
    more = "--spike-non-finite-iters 3 --keep-last 1"
    alone = run(shutil.copytree(folder, folder.with_name("other")), more, not_finite=[11, 12, 14])
    assert [loss is None for loss in alone[10:]] == [True, True, False, True]
    run(folder, f"{more} --exit-interval 12", not_finite=[11, 12, 13])
    assert run(folder, more, not_finite=[11, 12, 13]) == by_flag("9-15")


def test_overflows_count_only_once_the_loss_scale_cannot_fall(tmp_path):
    fp16 = "--fp16 --hysteresis 1 --initial-loss-scale 4294967296 --spike-non-finite-iters 2"
    with pytest.raises(UserError, match=r"iterations 4 to 5 were not finite, and .* no checkpoint"):
        run(tmp_path, f"{fp16} --min-loss-scale {2**28} --save-interval 9")


def test_it_does_not_go_back_behind_a_change_of_settings(folder):
    more = "--weight-decay 0.2 --spike-non-finite-iters 1"
    assert None not in run(folder, more, not_finite=[11])
    (rollback,) = json.loads((folder / "rollbacks.json").read_text())["rollbacks"]
    assert (rollback["checkpoint"], rollback["start"], rollback["stop"]) == (10, 80, 104)


def test_a_damaged_checkpoint_is_passed_over(tmp_path):
    run(tmp_path, "--exit-interval 10")
    file = next((tmp_path / "iter_0000008").glob("rank_*"))
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert run(tmp_path, rare=[11]) == by_flag("9-13")
    assert held(tmp_path / "set-aside") == [8, 10]


def test_a_stop_at_the_spike_saves_nothing_and_leaves_the_rest_to_the_next_job(folder):
    run(folder, "--exit-duration-in-mins 1e-9", rare=[11])
    assert held(folder) == [8]
    assert run(folder, rare=[11]) == by_flag("9-13")


def test_the_old_model_is_freed_before_the_new_one_is_built(folder):
    build, weights, alive = loop.Trainer.__init__, [], []

    def noting(self, *args, **kwargs):
        alive.append(sum(each() is not None for each in weights))
        build(self, *args, **kwargs)
        weights.extend(weakref.ref(w) for layer in self.engine.layers for w in layer.weights)

    with mock.patch.object(loop.Trainer, "__init__", noting):
        run(folder, rare=[11])
    assert alive == [0, 0]


def test_a_damaged_record_is_named_and_a_new_run_forgets_it(folder):
    (folder / "rollbacks.json").write_text('{"rollbacks": [{"cause": 1}]}')
    with pytest.raises(UserError, match=r"rollbacks\.json is damaged"):
        run(folder)
    for path in folder.glob("iter_*"):
        shutil.rmtree(path)
    run(folder, "--exit-interval 1")
    assert not (folder / "rollbacks.json").exists()


def test_the_default_limit_passes_noise_and_catches_a_slow_rise():
    wishes, noise = CheckpointConfig(), random.Random(0)
    noisy = [noise.gauss(2, 0.3) for _ in range(2000)]
    assert all(noisy[n] < spikes.loss_limit(noisy[n - 50 : n], wishes) for n in range(50, 2000))
    rising = [noise.gauss(2, 0.01) + 0.02 * max(0, n - 50) for n in range(70)]
    above = (n for n in range(50, 70) if rising[n] > spikes.loss_limit(rising[n - 50 : n], wishes))
    assert next(above) in (60, 61)


def test_a_loss_near_zero_may_be_many_times_its_median():
    assert 0.1 < spikes.loss_limit([0.004, 0.005, 0.007], CheckpointConfig()) < 0.11


@pytest.mark.parametrize(
    ("flags", "fix"),
    [("--save run", "--save-interval"), ("--save run --save-interval 1 --no-save-optim", "Drop")],
)
def test_flags_that_leave_nothing_to_go_back_to_are_refused(flags, fix):
    with pytest.raises(UserError, match=f"--max-rollbacks needs .*{fix}"):
        on_ranks(loop.train, RUN, "--max-rollbacks 1", flags)


@pytest.mark.slow
@pytest.mark.parametrize("step", ["sft", "reward", "dpo", "ppo"])
def test_post_training_rolls_back_too(step, tmp_path):
    flags = "--train-iters 5 --seq-length 16 --eval-iters 0"
    expected = rig.run(step, flags, "--skip-train-iteration-range 3-5").losses
    watch = "--max-rollbacks 1 --save-interval 1 --spike-margin 1"
    verdicts = [None, None, None, spikes.Spike(4, 4, "a test asked"), None, None, None]
    with mock.patch.object(spikes.SpikeWatch, "__call__", side_effect=verdicts):
        places = f"--save {tmp_path} --metrics-file {tmp_path}/metrics.jsonl"
        main([step, *rig.command(step, flags, watch, places)])
    assert losses(tmp_path) == pytest.approx(expected, rel=1e-4)
