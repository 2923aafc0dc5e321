"""The ranks that a launcher has started, of which only the first few may be needed."""

import contextlib
import json
import signal
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from megatron.config.errors import UserError
from megatron.config.launch import Launch
from megatron.data.files import JSON
from megatron.launch import signals
from megatron.launch.failures import reported_by_first
from megatron.launch.open_files import allow_open_files
from megatron.launch.rendezvous import Rendezvous, muted_stderr

_POLL_SECONDS = 1


class Roster:
    """A rendezvous of all the ranks, ahead of the one that the working ranks have."""

    def __init__(self, place: Launch, timeout: timedelta) -> None:
        self._place = place
        with reported_by_first(place.local_rank):
            allow_open_files(place)
            rendezvous = Rendezvous(place, timeout)
        rendezvous.await_arrivals(signals.heard)
        self._store = rendezvous.connect()
        #: Rank 0's holds the store's server, which must outlive the working ranks' use of it.
        self._rendezvous = None if place.rank else rendezvous

    def agree(self, decide: Callable[[], JSON]) -> JSON:
        """What `decide` returns on rank 0."""
        with reported_by_first(self._place.rank):
            if self._place.rank == 0:
                self._store.set("decision", json.dumps(decide()))
            try:
                with muted_stderr():
                    return json.loads(self._store.get("decision"))
            except dist.DistError:
                raise UserError("rank 0 has chosen no layout. Look for its error.") from None

    def run(self, working: int, work: Callable[[], None]) -> None:
        """Calls `work` on the first `working` ranks. The others return when rank 0 has ended.

        Leaving early would end the job under `srun --wait`, or where it empties a torchrun's node.
        """
        if self._place.rank >= working:
            self._await_end()
        elif self._place.rank:
            del self._store  # Each connection takes one of rank 0's open files.
            work()
        else:
            work()
            self._store.set("ended", "yes")

    def _await_end(self) -> None:
        with contextlib.suppress(dist.DistError), muted_stderr():  # The store ends with rank 0.
            while not self._store.check(["ended"]) and signals.heard() != signal.SIGTERM:
                time.sleep(_POLL_SECONDS)
