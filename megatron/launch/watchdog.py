"""Ends a job that has stopped making progress, and says which rank holds it up.

A thread on each rank watches that rank's heartbeat, and adds its progress to a counter in the
rendezvous store. If neither moves for the time-out, the job has hung. The first rank to notice
collects every rank's phase, stacks and message counts through the store, and names the culprit.
"""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, wait
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from megatron.config.launch import Launch
from megatron.config.plural import name_ranks
from megatron.launch.local_ranks import HUNG
from megatron.launch.rendezvous import Rendezvous, Store, append_line, read_lines
from megatron.parallel.background import in_background
from megatron.parallel.heartbeat import Heartbeat
from megatron.parallel.ledger import Progress, find_laggards
from megatron.parallel.nccl import write_flight_record

_THREAD = "watchdog"
_REPORTS_PER_TIMEOUT = 5
_FRAMES_SHOWN, _STACKS_SHOWN, _PHASES_SHOWN = 12, 3, 8


class RankStatus(NamedTuple):
    """What one rank is doing when the job hangs."""

    is_waiting: bool
    phases: int
    phase: str
    #: The source line that the training thread is at.
    place: str
    stacks: str
    progress: Progress


class Watchdog:
    """One rank's watcher thread. The job has hung when no rank at all has made progress."""

    def __init__(
        self,
        heartbeat: Heartbeat,
        place: Launch,
        rendezvous: Rendezvous | None,
        timeout: float,
        folder: Path,
    ) -> None:
        """After a hang under NCCL, each rank's flight record goes to a new folder in `folder`."""
        self._heartbeat, self._place, self._rendezvous = heartbeat, place, rendezvous
        self._timeout = timeout
        self._records, self._is_recording = folder.absolute() / "flight-records", threading.Lock()
        self._tick = min(2, timeout / 10)
        self._seconds_to_answer = 2 + 3 * self._tick
        self._thread, self._has_answered = threading.get_ident(), False
        #: How often any rank has said that it is making progress.
        self._job_progress = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=(done,), name=_THREAD, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _watch(self, done: threading.Event) -> None:
        """The thread's loop. It counts ticks and not time, so a suspended job has not hung."""
        seen, reported, quiet = (0, 0), 0, 0
        call: Future[None] | None = None
        ticks_per_report = max(1, int(self._timeout / self._tick / _REPORTS_PER_TIMEOUT))
        for tick, _ in enumerate(iter(lambda: done.wait(self._tick), True)):
            beats = self._heartbeat.beats
            now = beats, self._job_progress
            seen, quiet = now, quiet + 1 if seen == now else 0
            if quiet * self._tick >= self._timeout:
                self._end_job()
            has_progress = beats != reported and tick % ticks_per_report == 0
            # A call to the store may hang too, so none is made on this thread.
            if self._rendezvous and (has_progress or quiet) and (call is None or call.done()):
                reported = beats if has_progress else reported
                call = in_background(partial(self._sync_progress, has_progress), _THREAD)

    def _sync_progress(self, has_progress: bool) -> None:
        self._job_progress = self._store.add("news", int(has_progress))
        self._answer_if_asked()

    def _answer_if_asked(self) -> None:
        if not self._has_answered and self._store.check(["hung"]):
            self._has_answered = True
            append_line(self._store, "census", json.dumps([self._place.rank, *self._status()]))
            self._write_record()

    def _write_record(self) -> None:
        with self._is_recording, contextlib.suppress(OSError):  # a full disk may be why it hung
            if self._heartbeat.waits_on_gpu:
                write_flight_record(self._records / f"rank_{self._place.rank}")

    def _end_job(self) -> NoReturn:
        try:
            report = in_background(self._report, _THREAD).result(2 * self._seconds_to_answer)
        except (TimeoutError, dist.DistError):
            report = self._report_alone()
        if report:
            if self._heartbeat.waits_on_gpu:
                report += f" NCCL's flight records go to {self._records}."
            print(report, file=sys.stderr, flush=True)
        if report or not self._has_answered:
            wait([in_background(self._write_record, _THREAD)], self._seconds_to_answer)
        if not report:
            time.sleep(3 * self._seconds_to_answer)  # a launcher would end the reporter with us
        os._exit(HUNG)

    def _report(self) -> str | None:
        """The description of the hang, or None if another rank gives it."""
        statuses, size = {self._place.rank: self._status()}, self._place.world_size
        if self._rendezvous and not self._rendezvous.is_first_to_fail(self._store):
            time.sleep(self._tick)
            self._answer_if_asked()
            return None
        if self._rendezvous:
            self._store.set("hung", "yes")
            time.sleep(self._seconds_to_answer)
            answers = map(json.loads, read_lines(self._store, "census"))
            statuses |= {n: RankStatus._make([*rest, Progress(*far)]) for n, *rest, far in answers}
        return describe_hang(statuses, set(range(size)) - set(statuses), self._timeout)

    def _report_alone(self) -> str | None:
        """The report when the store does not answer, which points to rank 0, where it lives."""
        if self._place.rank > 1:
            return None
        silent = {0} - {self._place.rank}
        return describe_hang({self._place.rank: self._status()}, silent, self._timeout)

    @cached_property
    def _store(self) -> Store:
        assert self._rendezvous
        return self._rendezvous.connect()

    def _status(self) -> RankStatus:
        frames, heartbeat = sys._current_frames(), self._heartbeat
        # Autograd runs a GPU's backward pass on a thread that `threading` does not list.
        names = dict.fromkeys(frames, "of autograd or another library")
        names |= {thread.ident or 0: thread.name for thread in threading.enumerate()}
        stacks = "".join(
            f" Thread {names[thread]}:\n" + "".join(traceback.format_stack(frame, _FRAMES_SHOWN))
            for thread, frame in frames.items()
            if names[thread] != _THREAD
        )
        place = "".join(traceback.format_stack(frames.get(self._thread), 1))
        progress = heartbeat.ledger.progress()
        return RankStatus(
            heartbeat.is_waiting, heartbeat.phases, heartbeat.phase, place, stacks, progress
        )


class _GroupKey(NamedTuple):
    """What ranks that are listed together have in common. The likeliest culprit sorts first."""

    is_no_laggard: bool
    is_waiting: bool
    phases: int
    phase: str
    #: The message that a laggard never entered, or else the line that a busy rank is at.
    detail: str


def describe_hang(statuses: dict[int, RankStatus], silent: set[int], seconds: float) -> str:
    """The report of a hang: a few stacks, what all ranks are doing, and last the culprit."""
    laggards = {} if silent else find_laggards({n: each.progress for n, each in statuses.items()})
    alike: dict[_GroupKey, list[int]] = defaultdict(list)
    for rank, (is_waiting, phases, phase, place, *_) in sorted(statuses.items()):
        detail = laggards.get(rank, "" if is_waiting else place)
        alike[_GroupKey(rank not in laggards, is_waiting, phases, phase, detail)].append(rank)
    # If the messages tell nothing, the culprit waits for no other, is behind, and stands out.
    groups = sorted(alike.items(), key=lambda each: (*each[0][:3], len(each[1])))
    lines = [f"Stacks of rank {n}:\n{statuses[n].stacks}" for _, (n, *_) in groups[:_STACKS_SHOWN]]
    lines += [
        f"{name_ranks(ranks)}: {each.phase}{', waiting for another rank' * each.is_waiting}"
        for each, ranks in groups[:_PHASES_SHOWN]
    ]
    (_, is_waiting, _, phase, detail), ranks = groups[0]
    if silent:
        cause = f"No answer from {name_ranks(silent)} in {phase}: stopped, dead or cut off"
    elif laggards:
        who = "Its GPU" if statuses[ranks[0]].progress.unreached else "It"
        who = who if len(laggards) == 1 else f"Rank {ranks[0]}"
        cause = f"Stuck: {name_ranks(laggards)} in {phase}. {who} never entered {detail}"
    elif is_waiting:
        cause = f"All ranks wait for each other, with {name_ranks(ranks)} last in {phase}"
    else:
        cause = f"Stuck: {name_ranks(ranks)} in {phase}"
    verdict = (
        f"megatron: error: no progress for {seconds:g} s. {cause}. If that is only slow, raise "
        "--distributed-timeout-minutes."
    )
    return "\n".join([*lines, verdict])
