"""Megatron's lines about loading, saving, skipping and exiting, which users' monitors look for."""

import time

from megatron.config.printable import printable
from megatron.training.job import TrainingJob
from megatron.training.stop_vote import Stop


class Milestones:
    """Prints each line on one rank, and like Megatron at any --log-level."""

    def __init__(self, job: TrainingJob, speaks: bool) -> None:
        self._job, self._speaks, self._wishes = job, speaks, job.config.checkpoint

    def loading(self) -> None:
        if source := self._source():
            self._print(f" loading checkpoint from {source}")
        elif self._wishes.load and not self._job.resume.pretrained:
            self._print("    will not load any checkpoints and will start from random")

    def loaded(self) -> None:
        if source := self._source():
            self._print(f"  successfully loaded checkpoint from {source}")

    def saving(self, iteration: int) -> None:
        self._print(f"saving checkpoint at iteration {iteration:7d} to {self._wishes.save}")

    def saved(self, iteration: int) -> None:
        """Megatron-LM has changed one word here, so a run in its sample order gets its line."""
        history = self._job.corpus.history(self._job.batch_schedule.consumed(iteration)) or {}
        word = "from" if history.get("sample_order", "").startswith("core") else "at"
        where = f"{word} iteration {iteration:7d} to {self._wishes.save}"
        self._print(f"  successfully saved checkpoint {where}")

    def skipping_before(self, iteration: int) -> None:
        """Names the range whose data is dropped just before this iteration, if there is one."""
        schedule = self._job.batch_schedule
        before = schedule.span(iteration - 1).skipped_through if iteration > 1 else 0
        if (last := schedule.span(iteration).skipped_through) > before:
            skipped = f"{max(iteration, before + 1)} to {last}"
            self._print(f"Skipped iterations {skipped} due to --skip-train-iteration-range flag.")

    def exiting(self, stop: Stop, iteration: int) -> None:
        minutes = (time.time() - self._job.launch.started) / 60
        switch = self._job.config.run.kill_switch_path
        plain = f"exiting program at iteration {iteration}"
        event = {
            Stop.EXIT_INTERVAL: plain,
            Stop.EXIT_DURATION: f"exiting program after {minutes:.2f} minutes",
            Stop.KILL_SWITCH: f"Detected kill switch at {switch}. Exiting",
            Stop.TIME_LIMIT: f"{plain}: SLURM's time limit is near",
            Stop.SIGNAL: f"{plain}: a signal asked for it",
            Stop.SIGTERM: "exiting program after receiving SIGTERM.",
        }[stop]
        self._print(f"[{event}] datetime: {time.strftime('%Y-%m-%d %H:%M:%S')} ")

    def _source(self) -> str | None:
        """Megatron names --load, but a requeued run may be loading from --save."""
        if (path := self._job.resume.path) is None:
            return None
        folder = path if path == self._wishes.load else path.parent
        return f"{folder} at iteration {self._job.resume.counters.iteration}"

    def _print(self, line: str) -> None:
        if self._speaks:
            print(printable(line), flush=True)
