"""How the ranks find each other, and how the one that does not come is named."""

import contextlib
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from megatron.config.errors import UserError
from megatron.config.launch import Launch
from megatron.config.notices import to_stderr
from megatron.config.plural import name_ranks
from megatron.parallel.gloo import connect_on_demand

__all__ = ["OtherRankFailed", "Rendezvous", "Store", "append_line", "muted_stderr", "read_lines"]

#: Ranks that have checked in may be ready far apart, when only some have indexes to build.
PREPARATION = timedelta(hours=2)
_SECONDS_UNTIL_REMINDER = 60
_SECONDS_OF_GRACE = 10


class OtherRankFailed(RuntimeError):
    """Another rank failed during start-up, and reports why."""


class Rendezvous:
    """The ranks' key-value store, under a prefix that is new at each start of the job.

    torchrun keeps its store over restarts, and its nodes do not count those alike. So rank 0 draws
    the prefix, and tells it to each rank that asks.
    """

    def __init__(self, place: Launch, timeout: timedelta) -> None:
        self._place, self._timeout = place, timeout
        self._name = secrets.token_hex(8)
        holds_store = place.rank == 0 and not launcher_holds_store()
        try:
            with muted_stderr():
                self._root = self._open(holds_store)
            if place.rank:
                append_line(self._root, "askers", self._name)
                self._name = self._root.get(f"answers/{self._name}").decode()
        except dist.DistError as error:
            raise UserError(self._connection_error(error, holds_store)) from None
        self._store = PrefixStore(self._name, self._root)
        append_line(self._store, "arrived", f"{place.rank} {place.world_size}")

    def await_arrivals(self, is_called_off: Callable[[], object] = lambda: False) -> None:
        """Rank 0 waits until every rank has passed its own checks. The others go on."""
        if self._place.rank:
            return
        answered, reminded = 0, False
        for seconds in _polling(self._timeout):
            askers = read_lines(self._root, "askers")
            for asker in askers[answered:]:
                self._root.set(f"answers/{asker}", self._name)
            answered = len(askers)
            if not (missing := self._missing("arrived")):
                return
            if is_called_off() and seconds > _SECONDS_OF_GRACE:
                raise UserError(f"a signal came before {name_ranks(missing)} had arrived.")
            if seconds > _SECONDS_UNTIL_REMINDER and not reminded:
                to_stderr(f"Still waiting for {name_ranks(missing)}.")
                reminded = True
        raise UserError(
            f"{name_ranks(missing)} of {self._place.world_size} did not arrive within "
            f"{self._timeout}. Look for an error on that node, and check the launcher's count of "
            "nodes. If it is only slow, raise --distributed-timeout-minutes."
        )

    def join(self) -> None:
        """Wait until all are ready, and make the default process group."""
        rank, size = self._place.rank, self._place.world_size
        append_line(self._store, "ready", f"{rank} {size}")
        self._store.add("ready count", 1)
        for _ in _polling(PREPARATION + self._timeout):
            if self._store.add("ready count", 0) >= size:
                break
            if self._store.check(["failures"]):
                raise OtherRankFailed
        else:
            raise UserError(
                f"{name_ranks(self._missing('ready'))} did not open the data within "
                f"{PREPARATION}. Build the indexes ahead of the job, with `megatron index`."
            )
        connect_on_demand()
        dist.init_process_group(
            "gloo", store=self._store, rank=rank, world_size=size, timeout=self._timeout
        )

    def connect(self) -> Store:
        """A connection for another thread. One serves a single call at a time."""
        return PrefixStore(self._name, self._open(holds_store=False))

    def is_first_to_fail(self, store: Store | None = None) -> bool:
        try:
            with contextlib.nullcontext() if store else muted_stderr():
                return (store or self._store).add("failures", 1) == 1
        except dist.DistError:  # the store has died with rank 0
            return self._place.rank == 1

    def _open(self, holds_store: bool) -> Store:
        if self._place.address is None:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            store = FileStore(str(self._place.rendezvous_file))
            store.set_timeout(self._timeout)
            return store
        host, port = self._place.address
        # As a tenant, rank 0 shares the server that a `Roster` may have opened on that port.
        return TCPStore(
            host, port, None, holds_store, self._timeout, wait_for_workers=False, multi_tenant=True
        )

    def _missing(self, key: str) -> set[int]:
        size = self._place.world_size
        missing = set(range(size))
        for line in read_lines(self._store, key):
            rank, its_size = map(int, line.split())
            if its_size != size:
                raise UserError(
                    f"rank {rank} expects {its_size} ranks, but rank 0 expects {size}. Give every "
                    "node's launcher the same numbers of nodes and ranks."
                )
            if rank not in missing:
                raise UserError(
                    f"two processes say that they are rank {rank}. Give each node its own node "
                    "rank, and each job its own MASTER_PORT."
                )
            missing.remove(rank)
        return missing

    def _connection_error(self, error: Exception, holds_store: bool) -> str:
        host, port = self._place.address or ("this machine", 0)
        if holds_store:
            cause = str(error).splitlines()[0].rpartition("message: ")[2]
            return f"rank 0 cannot listen on port {port}: {cause}. Set another MASTER_PORT."
        return (
            f"rank 0 did not answer rank {self._place.rank} at {host}:{port}. Look for an error "
            "on its node, and check MASTER_ADDR and MASTER_PORT."
        )


def launcher_holds_store() -> bool:
    """Whether the store lives in rank 0's launcher, as under torchrun, and not in that rank."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def append_line(store: Store, key: str, line: str) -> None:
    store.append(key, f"{line}\n")  # type: ignore[attr-defined]


def read_lines(store: Store, key: str) -> list[str]:
    return store.get(key).decode().splitlines() if store.check([key]) else []


@contextlib.contextmanager
def muted_stderr() -> Iterator[None]:
    """Mute stderr, where each rank would print a C++ stack if the store is out of reach."""
    kept, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
        os.close(nowhere)


def _polling(limit: timedelta) -> Iterator[float]:
    """Yield the seconds so far: often at first, since most waits are short, then less often."""
    start, seconds = time.monotonic(), 0.0
    while seconds <= limit.total_seconds():
        yield seconds
        time.sleep(min(0.5, 0.002 + seconds / 20))
        seconds = time.monotonic() - start
