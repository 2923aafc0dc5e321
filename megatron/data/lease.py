"""One writer for a folder, whatever the file system's locks are worth.

A lock may be missing, or hold on one node only and still report success. So the writer also keeps
a file of its own beside the lock's, its lease, and rewrites it every few seconds. A newcomer
watches any lease that it finds: one that changes is a running job's, and one that stays the same
for long is a dead job's. No clocks are compared.
"""

import contextlib
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from megatron.config.errors import UserError
from megatron.config.notices import log
from megatron.data.files import lock
from megatron.data.nodes import exists, node_id

#: In seconds: between renewals, and until a lease that is not renewed ends.
_RENEWAL, _TERM = 2.0, 30.0
#: In seconds. NFS 4 keeps a lost node's locks for 90.
_LOCK_RECOVERY = 120.0


@contextlib.contextmanager
def leased(guard: Path, progress: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Keep out all others who name the file `guard`. Raises BlockingIOError if one is running."""
    with guard.open("ab") as file:
        lease, ended = _acquire(guard, file, progress), threading.Event()
        renewing = threading.Thread(target=_renew, args=(lease, ended), name="lease", daemon=True)
        renewing.start()
        try:
            yield
        finally:
            ended.set()
            renewing.join()
            with contextlib.suppress(OSError):  # One that stays ends by itself.
                lease.unlink()


def require_lease(guard: Path) -> None:
    """Stop a job that was frozen for so long that another took it for dead."""
    if exists(_ended(_own_lease(guard))):
        raise UserError(
            f"another job took over {guard.parent} while this one gave no sign of life for "
            f"{_TERM:.0f} s. Let that job go on."
        )


def _acquire(guard: Path, file: IO[bytes], progress: Callable[[], None]) -> Path:
    own, here = _own_lease(guard), f"{guard.name}-{node_id()}-"
    try:
        is_locked = lock(file, wait=False)
    except BlockingIOError:
        if not (remote := [each for each in _leases(guard) if not each.name.startswith(here)]):
            raise
        silent = _watch(remote, progress)
        is_locked = _lock_of_lost_node(file, progress)
        _end(silent)
    while True:
        for lease in _leases(guard) if is_locked else []:
            if lease.name.startswith(here):  # If its job were alive, it would have the lock.
                lease.unlink(missing_ok=True)
        _end(_watch(_leases(guard), progress))
        own.touch()
        if _leases(guard) == [own]:  # Of two that come at once, at least one sees the other.
            _ended(own).unlink(missing_ok=True)
            return own
        own.unlink(missing_ok=True)
        time.sleep(random.SystemRandom().uniform(0, _RENEWAL))


def _watch(leases: list[Path], progress: Callable[[], None]) -> list[Path]:
    """The leases that stay the same for a term. Raises BlockingIOError if one is renewed."""
    seen, start, has_told = {each: _read(each) for each in leases}, time.monotonic(), False
    while seen and (waited := time.monotonic() - start) < _TERM:
        if waited > 2 * _RENEWAL and not has_told:
            log.warning(f"Waiting {_TERM:.0f} s to be sure that {leases[0].parent} is not in use.")
            has_told = True
        progress()
        time.sleep(_RENEWAL / 10)
        now = {each: text for each in seen if (text := _read(each)) is not None}
        if any(text != seen[each] for each, text in now.items()):
            raise BlockingIOError
        seen = dict(now)
    return list(seen)


def _end(leases: list[Path]) -> None:
    for lease in leases:
        with contextlib.suppress(FileNotFoundError):
            lease.rename(_ended(lease))


def _lock_of_lost_node(file: IO[bytes], progress: Callable[[], None]) -> bool:
    """Take a lock that the file server has yet to free."""
    deadline = time.monotonic() + _LOCK_RECOVERY - _TERM
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return lock(file, wait=False)
        progress()
        time.sleep(_RENEWAL)
    return lock(file, wait=False)


def _renew(lease: Path, ended: threading.Event) -> None:
    while not ended.wait(_RENEWAL):
        with contextlib.suppress(OSError), lease.open("r+b") as file:
            file.write(os.urandom(8).hex().encode())


def _read(lease: Path) -> bytes | None:
    try:
        return lease.read_bytes()
    except FileNotFoundError:
        return None


def _leases(guard: Path) -> list[Path]:
    return list(guard.parent.glob(f"{guard.name}-*.lease"))


def _own_lease(guard: Path) -> Path:
    return Path(f"{guard}-{node_id()}-{os.getpid()}.lease")


def _ended(lease: Path) -> Path:
    return lease.with_suffix(".ended")
