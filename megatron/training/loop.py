"""The training loop, in Megatron's order: kill switch, step, log, validate, save, exit tests."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from megatron.config.blends import Split
from megatron.config.errors import UserError
from megatron.config.notices import log
from megatron.launch.rank import prepared_again, work_from_a_good_checkpoint
from megatron.model.batch import MicroBatch
from megatron.optim.replicas import drifted_tensors
from megatron.parallel.world import World
from megatron.training.algorithm import StepAbandoned
from megatron.training.job import TrainingJob
from megatron.training.log_files import despite_disk_faults
from megatron.training.meters import Stopwatch, Tracer
from megatron.training.reports import Evaluation, Iteration, Report, open_reports
from megatron.training.reports.milestones import Milestones
from megatron.training.reports.summary import describe
from megatron.training.saving import Saves, holding_save_folder
from megatron.training.spikes import Spike, SpikeWatch, after_rollback, roll_back
from megatron.training.stop_vote import StepStatus, Stop, StopVote

_MOST_OVERFLOWS_IN_A_ROW = 100


def train(job: TrainingJob, world: World) -> None:
    log.info(describe(job))
    if not job.config.saves and not job.config.run.eval_only:
        log.warning("There is no --save, so the trained model will not be kept.")
    with world.together():
        if world.is_last:
            job.recipe.check_logs(job.config)
    with holding_save_folder(job, world):
        goes_on = _train_until_rollback(job, world)
        while goes_on:  # It starts as a requeued job would, so the two cannot differ.
            job = prepared_again(job, world, partial(after_rollback, job, world.heartbeat))
            goes_on = work_from_a_good_checkpoint(_train_until_rollback, job, world, job.restarted)


def _train_until_rollback(job: TrainingJob, world: World) -> bool:
    """Returns whether the job is to go on from an earlier checkpoint."""
    with contextlib.ExitStack() as stack:
        trainer = Trainer(job, world, speaks=world.is_last)
        with world.together():
            reports = stack.enter_context(open_reports(job)) if world.is_last else []
            if profile := job.config.logging.profile:
                with despite_disk_faults(profile):
                    profile.mkdir(parents=True, exist_ok=True)
        trainer.run(reports)
    return trainer.goes_on_earlier


class Trainer:
    """Takes an algorithm through the iterations of a run, and tells the reports."""

    def __init__(self, job: TrainingJob, world: World, speaks: bool = False) -> None:
        """With `speaks`, this rank prints Megatron's lines about loading, saving and stopping."""
        self._job, self._config, self._world = job, job.config, world
        self._milestones = milestones = Milestones(job, speaks)
        milestones.loading()
        self.algorithm = job.recipe.algorithm(job, world)
        milestones.loaded()
        self.engine = self.algorithm.engine
        self.counters = dataclasses.replace(job.resume.counters)
        self._reader = job.recipe.reader(job.config, job.tokenizer.eod, world)
        folder = job.config.checkpoint.save if job.config.saves else None
        self.saves = Saves(self.algorithm, folder, milestones) if folder else None
        self._stop_vote, self._stopwatch = StopVote(job, world), Stopwatch(world.heartbeat)
        self._tracer = Tracer(job.config.logging.profile, self._remaining(), world.rank)
        self._reports: Sequence[Report] = ()
        self._stop: Stop | None = None
        self._watch = SpikeWatch(job, self.counters)
        self._has_rolled_back = False

    @property
    def goes_on_earlier(self) -> bool:
        """Whether `run` has ended in a rollback, and nothing asks the job to stop."""
        return self._has_rolled_back and not self._stop

    def run(self, reports: Sequence[Report] = ()) -> None:
        self._reports = reports
        try:
            self._run()
        except StepAbandoned as error:
            self._end_validation()
            self.save(is_last=True)
            self._world.control.barrier()  # A launcher ends all ranks once the first has failed.
            raise UserError(f"{error}{self._what_is_saved()}") from None
        except Exception:
            if self.saves:  # a save that is under way may be the last for a long time
                with contextlib.suppress(Exception):
                    self.saves.finish()
            raise
        self.algorithm.finish_param_sync()

    def iterations(self) -> Iterator[Iteration]:
        """Trains one iteration for each that is taken."""
        batch_schedule = self._job.batch_schedule
        stream = self._job.corpus.train
        numbers = self._remaining()
        if not numbers:
            return
        assert stream is not None
        batches = self._reader.read(stream, map(batch_schedule.samples, numbers))
        self._stopwatch.lap()
        for number in numbers:
            self._milestones.skipping_before(number)
            with self._tracer.watching(number):
                record = self._step(number, batches)
            yield record

    def _remaining(self) -> range:
        return range(self.counters.iteration + 1, self._job.batch_schedule.last_iteration + 1)

    def _what_is_saved(self) -> str:
        done, resume = self.counters.iteration, self._job.resume
        if not (self.saves and done):
            return ""
        loaded = resume.path if done == resume.counters.iteration else None
        folder = loaded.parent if loaded else self._config.checkpoint.save
        return f" Iteration {done} is saved in {folder}."

    def _run(self) -> None:
        self._vote()
        stop, last = self._stop, self._job.batch_schedule.last_iteration
        if not self._config.run.eval_only:
            stop = stop or self._train()
            self._tracer.finish()
        if not self._has_rolled_back:
            self._finish(evaluates=not stop)
        if self._is_urgent:
            stop = self._stop
            for report in self._reports:
                report.hurry()
            # An evaluation that outlasts a whole job must not be requeued for ever.
            if self.saves and self._job.resume.counters.iteration < last:
                self.saves.ask_for_another_job()
        if stop:
            self._milestones.exiting(stop, self.counters.iteration)

    def _finish(self, evaluates: bool) -> None:
        if evaluates:
            # The position stays, so that a job that loads the last checkpoint reads the same.
            start = self.counters.validated_samples
            self._evaluate("valid", start, "the end of training for val data")
        self.save(is_last=True)
        if evaluates:
            self._evaluate("test", 0, "the end of training for test data")

    def _train(self) -> Stop | None:
        """Trains, and returns why it stopped early, if it did."""
        run, checkpoint = self._config.run, self._config.checkpoint
        if self.counters.owes_validation:
            self._stop_vote.note_step(0)  # The time limit counts only once a step is noted.
            # Even after a stop one step follows, since only a new checkpoint clears the debt.
            self._validate()
        for record in self.iterations():
            for report in self._reports:
                report.iteration(record)
            if spike := self._watch(record):
                self._roll_back(spike)
                return self._stop
            self._check_health(record)
            if _is_due(record.number, run.eval_interval):
                self._validate()
            self._end_validation()
            if _is_due(record.number, run.exit_interval):
                return self._stop or Stop.EXIT_INTERVAL
            if self._stop:
                return self._stop
            if _is_due(record.number, checkpoint.save_interval, checkpoint.keep_every):
                self.save()
        return self._stop

    def _step(self, number: int, batches: Iterator[list[MicroBatch]]) -> Iteration:
        optimizer, counters = self.engine.optimizer, self.counters
        timing = partial(self._stopwatch.timing, iteration=number)
        schedule, wishes = self._job.batch_schedule, self._config.logging
        samples, pace = schedule.samples(number), schedule.span(number).pace
        with timing("batch-generator"):
            micro_batches = next(batches)
        rates = self._job.learning_rate.rates(counters.applied_samples)
        with self._stop_vote.during_step(self.saves.saver if self.saves else None):
            stats = self.algorithm.step(micro_batches, rates, timing)
        metrics = self.algorithm.take_metrics()
        counters.iteration, counters.updates = number, optimizer.updates
        counters.applied_samples += 0 if stats.overflowed else len(samples) * pace
        counters.overflows_in_a_row = counters.overflows_in_a_row + 1 if stats.overflowed else 0

        weight_norm = optimizer.weight_norm() if wishes.logs_weight_norm_at(number) else None
        lap = self._stopwatch.lap()
        self._stop_vote.note_step(lap.seconds)
        status = self._vote(lap.busy_seconds)
        return Iteration(
            number,
            samples.stop,
            len(samples),
            self._config.batch.seq_length,
            stats,
            self._job.learning_rate(counters.applied_samples),
            optimizer.loss_scale.value if self._config.precision.fp16 else None,
            weight_norm,
            lap.seconds,
            lap.parts,
            metrics,
            status.busy_seconds,
            status.peak_memory_bytes,
            self._job.learning_rate.rates(counters.applied_samples).decoupled_lr,
        )

    def _roll_back(self, spike: Spike) -> None:
        assert self.saves
        self.saves.finish()
        self.saves.require_folder()
        self._world.heartbeat.enter(f"rolling back from iteration {spike.last}")
        with self._world.together():
            if self._world.is_last:
                roll_back(self._job, spike, self.counters.watched_since or 0)
        self._has_rolled_back = True

    def _check_health(self, record: Iteration) -> None:
        if (row := self.counters.overflows_in_a_row) >= _MOST_OVERFLOWS_IN_A_ROW:
            raise UserError(
                f"the gradients were not finite for {row} iterations in a row, from "
                f"{record.number - row + 1} on. Go back before that with --load-iteration, and use "
                "--bf16, a lower --loss-scale, or a lower --lr with --override-lr-scheduler."
            )
        if _is_due(record.number, self._config.run.check_replicas_interval) and (
            drifted := drifted_tensors(
                self.engine.optimizer, self._world, self.engine.built_in_buffers()
            )
        ):
            raise UserError(
                f"after iteration {record.number}, the ranks' copies of these differ: "
                f"{', '.join(drifted)}. Resume from the last checkpoint; if it happens again, "
                "suspect the hardware, or a layer of your own that is not deterministic."
            )

    def _validate(self) -> None:
        counters, when = self.counters, f"iteration {self.counters.iteration}"
        counters.owes_validation = True  # A run that abandons it saves these counters.
        counters.validated_samples = self._evaluate("valid", counters.validated_samples, when)
        counters.owes_validation = False

    def _end_validation(self) -> None:
        for report in self._reports:
            report.validated()

    def _evaluate(self, split: Split, start: int, when: str) -> int:
        """Evaluates each group, and returns the position after it, even if it was cut short."""
        groups = self._job.corpus.test if split == "test" else self._job.corpus.valid
        if not groups:
            return start
        iteration = self.counters.iteration
        consumed = self._job.batch_schedule.consumed(iteration)
        size = self._config.batch.evaluation_size(consumed)
        end = start + self._config.run.eval_iters * size
        for name, stream in groups.items():
            phase = f"evaluating {name} at iteration {iteration}"
            self._world.heartbeat.enter(phase)
            batches = self._reader.read(
                stream, (range(n, n + size) for n in range(start, end, size))
            )
            loss = self.algorithm.evaluate(itertools.takewhile(lambda _: self._has_time(), batches))
            metrics = self.algorithm.take_metrics()
            if self._is_urgent:
                log.info(f"The evaluation at {when} was cut short.")
                break
            for report in self._reports:
                report.evaluation(Evaluation(split, name, when, iteration, consumed, loss, metrics))
        self._stopwatch.lap()
        return end

    def save(self, is_last: bool = False) -> None:
        if self.saves:
            is_lost = self.counters.overflows_in_a_row or self.counters.non_finite_in_a_row
            self.saves.save(self.counters, is_last=is_last, is_healthy=not is_lost)
            self._stopwatch.lap()

    def _vote(self, busy_seconds: float | None = None) -> StepStatus:
        saver = self.saves.saver if self.saves else None
        status = self._stop_vote(busy_seconds, saver)
        self._stop = max(filter(None, (self._stop, status.stop)), default=None)
        if self.saves and not status.anyone_is_saving:
            self.saves.collect()
        return status

    def _has_time(self) -> bool:
        self._vote()
        return not self._is_urgent

    @property
    def _is_urgent(self) -> bool:
        return self._stop is not None and self._stop.is_urgent


def _is_due(iteration: int, *intervals: int | None) -> bool:
    return any(interval and iteration % interval == 0 for interval in intervals)
