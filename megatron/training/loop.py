"""The training loop, in Megatron's order: kill switch, step, log, validate, save, exit tests."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence

import torch

from megatron.checkpoint.folder import checkpoint_path
from megatron.checkpoint.save import claimed, save_checkpoint
from megatron.config.errors import UserError
from megatron.data.corpus import SampleStream
from megatron.model.batch import MicroBatch
from megatron.optim.master import WEIGHT
from megatron.optim.replicas import drifted_tensors
from megatron.parallel.world import World
from megatron.training.batches import BatchReader
from megatron.training.engine import Engine
from megatron.training.job import Job
from megatron.training.meters import Stopwatch, peak_memory_bytes, traced
from megatron.training.notices import log
from megatron.training.origin import Snapshot, stored_flags
from megatron.training.reports import Evaluation, Iteration, Report, open_reports
from megatron.training.reports.summary import describe

_MOST_OVERFLOWS_IN_A_ROW = 100
#: Counted from the start of this run: the first two compile kernels and fill caches.
_PROFILED_ITERATION = 3


def train(job: Job, world: World) -> None:
    log.info(describe(job))
    save, profile = job.config.checkpoint.save, job.config.logging.profile
    with contextlib.ExitStack() as stack:
        if save and not job.config.run.eval_only:
            stack.enter_context(claimed(save, world))
        with world.together():
            reports = stack.enter_context(open_reports(job)) if world.is_last else []
            if profile:
                profile.mkdir(parents=True, exist_ok=True)
        Trainer(job, world, reports).run()


class Trainer:
    def __init__(self, job: Job, world: World, reports: Sequence[Report] = ()) -> None:
        self._job, self._config, self._world, self._reports = job, job.config, world, reports
        self.engine = Engine(job, world)
        self._reader = BatchReader(job.config, job.tokenizer.eod, world)
        self.counters = dataclasses.replace(job.origin.counters)
        self._saved_at = self.counters.iteration
        self._overflows_in_a_row = 0
        self._stopwatch = Stopwatch()

    def run(self) -> None:
        corpus = self._job.corpus
        reason = self._kill_switch()
        if not reason and not self._config.run.eval_only:
            reason = self._train()
        if reason:
            self._save()
            log.info(f"Stopping after iteration {self.counters.iteration}: {reason}.")
        else:
            self._validate("the end of training for val data")
            self._save()
            self._evaluate(corpus.test, 0, "the end of training for test data")
        self.engine.state.settle()

    def iterations(self) -> Iterator[Iteration]:
        """Trains one iteration for each that is taken."""
        itinerary, stream = self._job.itinerary, self._job.corpus.train
        numbers = range(self.counters.iteration + 1, itinerary.last_iteration + 1)
        if not numbers:
            return
        assert stream is not None
        traces = {numbers[:_PROFILED_ITERATION][-1]: self._config.logging.profile}
        batches = self._reader.read(stream, map(itinerary.samples, numbers))
        self._stopwatch.lap()
        for number in numbers:
            with traced(traces.get(number), self._world):
                record = self._step(number, batches)
            yield record

    def _train(self) -> str | None:
        """Returns why it stopped early, if it did."""
        run, checkpoint = self._config.run, self._config.checkpoint
        for record in self.iterations():
            for report in self._reports:
                report.iteration(record)
            self._check_health(record)
            if _is_due(record.number, run.eval_interval):
                self._validate(f"iteration {record.number}")
            if _is_due(record.number, checkpoint.save_interval):
                self._save()
            if _is_due(record.number, run.exit_interval):
                return f"--exit-interval is {run.exit_interval}"
            if reason := self._out_of_time() or self._kill_switch():
                return reason
        return None

    def _step(self, number: int, batches: Iterator[list[MicroBatch]]) -> Iteration:
        optimizer, counters, timing = self.engine.optimizer, self.counters, self._stopwatch.timing
        samples, wishes = self._job.itinerary.samples(number), self._config.logging
        with timing("batch-generator"):
            micro_batches = next(batches)
        with timing("forward-backward"):
            measures = self.engine.compute_gradients(micro_batches)
        with timing("optimizer"):
            optimizer.step(measures, self._job.learning_rate(counters.applied_samples))
        counters.iteration, counters.updates = number, optimizer.updates
        counters.applied_samples += 0 if measures.overflowed else len(samples)

        weight_norm = optimizer.weight_norm() if wishes.logs_weight_norm_at(number) else None
        memory = peak_memory_bytes(self._world) if wishes.metrics_file else None
        return Iteration(
            number,
            samples.stop,
            len(samples),
            self._config.batch.seq_length,
            measures,
            self._job.learning_rate(counters.applied_samples),
            optimizer.loss_scale.value if self._config.precision.fp16 else None,
            weight_norm,
            *self._stopwatch.lap(),
            memory,
        )

    def _check_health(self, record: Iteration) -> None:
        self._overflows_in_a_row = self._overflows_in_a_row + 1 if record.measures.overflowed else 0
        if self._overflows_in_a_row == _MOST_OVERFLOWS_IN_A_ROW:
            raise UserError(
                f"the gradients were not finite for {_MOST_OVERFLOWS_IN_A_ROW} iterations in a "
                f"row, up to {record.number}. Resume with a lower --lr or --loss-scale, or --bf16."
            )
        if _is_due(record.number, self._config.run.check_replicas_interval) and (
            drifted := drifted_tensors(self.engine.optimizer, self._world)
        ):
            raise UserError(
                f"after iteration {record.number}, the ranks' copies of these differ: "
                f"{', '.join(drifted)}. Resume from the last checkpoint; if it happens again, "
                "suspect the hardware, or a layer of your own that is not deterministic."
            )

    def _validate(self, when: str) -> None:
        counters = self.counters
        counters.validated_samples = self._evaluate(
            self._job.corpus.valid, counters.validated_samples, when
        )

    def _evaluate(self, groups: Mapping[str, SampleStream], start: int, when: str) -> int:
        """Returns the position after the samples that it read of each group."""
        if not groups:
            return start
        iteration = self.counters.iteration
        consumed = self._job.itinerary.consumed(iteration)
        size = self._config.batch.size_after(consumed)
        end = start + self._config.run.eval_iters * size
        for name, stream in groups.items():
            batches = (range(first, first + size) for first in range(start, end, size))
            loss = self.engine.evaluate(self._reader.read(stream, batches))
            for report in self._reports:
                report.evaluation(Evaluation(name, when, iteration, consumed, loss))
        self._stopwatch.lap()
        return end

    def _save(self) -> None:
        config, job, iteration = self._config, self._job, self.counters.iteration
        if config.checkpoint.save is None or iteration == self._saved_at:
            return
        optimizer = self.engine.optimizer
        snapshot = Snapshot(
            stored_flags(config),
            config.model.architecture(),
            job.tokenizer.description(),
            self.counters,
            job.itinerary.until(iteration),
            job.corpus.history(job.itinerary.consumed(iteration)),
            job.learning_rate,
            optimizer.loss_scale if config.precision.has_dynamic_scale else None,
        )
        pieces = optimizer.counted_pieces()
        if config.checkpoint.no_save_optim:
            pieces = (each for each in pieces if each[0] == WEIGHT)
        path = checkpoint_path(config.checkpoint.save, iteration)
        save_checkpoint(path, pieces, snapshot.to_json(), job.tokenizer, self._world)
        self._saved_at = iteration
        log.info(f"Saved {path}")
        self._stopwatch.lap()

    def _kill_switch(self) -> str | None:
        path = self._config.run.kill_switch_path
        return f"{path} exists" if path and self._on_any_rank(path.exists()) else None

    def _out_of_time(self) -> str | None:
        minutes = self._config.run.exit_duration_in_mins
        if minutes and self._on_any_rank(time.time() - self._job.launch.started > 60 * minutes):
            return f"--exit-duration-in-mins is {minutes:g}"
        return None

    def _on_any_rank(self, condition: bool) -> bool:
        return bool(self._world.control.all_reduce(torch.tensor([int(condition)])))


def _is_due(iteration: int, interval: int | None) -> bool:
    return interval is not None and iteration % interval == 0
