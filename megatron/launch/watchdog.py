"""Ends a job that has stopped making progress, and says which rank holds it up."""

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
from megatron.launch.rendezvous import Rendezvous, Store, sign, signatures
from megatron.parallel.background import in_background
from megatron.parallel.heartbeat import Heartbeat
from megatron.parallel.ledger import Progress, find_laggards
from megatron.parallel.nccl import write_flight_record

_THREAD = "watchdog"
_NEWS_A_TIMEOUT = 5
_FRAMES_SHOWN, _STACKS_SHOWN, _PHASES_SHOWN = 12, 3, 8


class Sighting(NamedTuple):
    is_waiting: bool
    phases: int
    phase: str
    #: The line that the training thread is at.
    place: str
    stacks: str
    progress: Progress


class Watchdog:
    """A thread on each rank. The job has hung when no rank at all has made progress."""

    def __init__(
        self,
        heartbeat: Heartbeat,
        place: Launch,
        rendezvous: Rendezvous | None,
        timeout: float,
        folder: Path,
    ) -> None:
        """After a hang under NCCL, each rank's flight record goes to a new folder in `folder`."""
        self._heartbeat, self._place, self._rendezvous, self._timeout = (
            heartbeat,
            place,
            rendezvous,
            timeout,
        )
        self._records, self._is_recording = folder.absolute() / "flight-records", threading.Lock()
        self._tick = min(2, timeout / 10)
        self._seconds_to_answer = 2 + 3 * self._tick
        self._thread, self._has_answered = threading.get_ident(), False
        #: How often any rank has said that it is making progress.
        self._news = 0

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
        """It counts ticks and not time, so a job that was suspended has not hung."""
        seen, told, quiet = (0, 0), 0, 0
        call: Future[None] | None = None
        ticks_between_news = max(1, int(self._timeout / self._tick / _NEWS_A_TIMEOUT))
        for tick, _ in enumerate(iter(lambda: done.wait(self._tick), True)):
            beats = self._heartbeat.beats
            seen, quiet = (beats, self._news), quiet + 1 if seen == (beats, self._news) else 0
            if quiet * self._tick >= self._timeout:
                self._end_job()
            has_news = beats != told and tick % ticks_between_news == 0
            # A call to the store may hang too, so none is made on this thread.
            if self._rendezvous and (has_news or quiet) and (call is None or call.done()):
                told = beats if has_news else told
                call = in_background(partial(self._swap_news, has_news), _THREAD)

    def _swap_news(self, has_news: bool) -> None:
        self._news = self._store.add("news", int(has_news))
        self._answer_if_asked()

    def _answer_if_asked(self) -> None:
        if not self._has_answered and self._store.check(["hung"]):
            self._has_answered = True
            sign(self._store, "census", json.dumps([self._place.rank, *self._sighting()]))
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
        """None if another rank reports."""
        sightings, size = {self._place.rank: self._sighting()}, self._place.world_size
        if self._rendezvous and not self._rendezvous.is_first_to_fail(self._store):
            time.sleep(self._tick)
            self._answer_if_asked()
            return None
        if self._rendezvous:
            self._store.set("hung", "yes")
            time.sleep(self._seconds_to_answer)
            answers = map(json.loads, signatures(self._store, "census"))
            sightings |= {n: Sighting._make([*rest, Progress(*far)]) for n, *rest, far in answers}
        return describe_hang(sightings, set(range(size)) - set(sightings), self._timeout)

    def _report_alone(self) -> str | None:
        """The store is in rank 0's process, or in its launcher's."""
        if self._place.rank > 1:
            return None
        silent = {0} - {self._place.rank}
        return describe_hang({self._place.rank: self._sighting()}, silent, self._timeout)

    @cached_property
    def _store(self) -> Store:
        assert self._rendezvous
        return self._rendezvous.connect()

    def _sighting(self) -> Sighting:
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
        return Sighting(
            heartbeat.is_waiting, heartbeat.phases, heartbeat.phase, place, stacks, progress
        )


class _Likeness(NamedTuple):
    """What ranks that are listed together have in common. The likeliest culprit sorts first."""

    is_no_laggard: bool
    is_waiting: bool
    phases: int
    phase: str
    #: The message that a laggard never entered, or else the line that a busy rank is at.
    detail: str


def describe_hang(sightings: dict[int, Sighting], silent: set[int], seconds: float) -> str:
    """A few stacks, what all the ranks are doing, and last the culprit."""
    laggards = {} if silent else find_laggards({n: each.progress for n, each in sightings.items()})
    alike: dict[_Likeness, list[int]] = defaultdict(list)
    for rank, (is_waiting, phases, phase, place, *_) in sorted(sightings.items()):
        detail = laggards.get(rank, "" if is_waiting else place)
        alike[_Likeness(rank not in laggards, is_waiting, phases, phase, detail)].append(rank)
    # If the messages tell nothing, the culprit waits for no other, is behind, and stands out.
    groups = sorted(alike.items(), key=lambda each: (*each[0][:3], len(each[1])))
    lines = [f"Stacks of rank {n}:\n{sightings[n].stacks}" for _, (n, *_) in groups[:_STACKS_SHOWN]]
    lines += [
        f"{name_ranks(ranks)}: {each.phase}{', waiting for another rank' * each.is_waiting}"
        for each, ranks in groups[:_PHASES_SHOWN]
    ]
    (_, is_waiting, _, phase, detail), ranks = groups[0]
    if silent:
        cause = f"No answer from {name_ranks(silent)} in {phase}: stopped, dead or cut off"
    elif laggards:
        who = "Its GPU" if sightings[ranks[0]].progress.unreached else "It"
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
