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
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from megatron.config.errors import UserError
from megatron.config.notices import to_stderr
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
        _renew(lease, file)

        def keep_renewing() -> None:
            while not ended.wait(_RENEWAL):
                _renew(lease, file)

        renewing = threading.Thread(target=keep_renewing, name="lease", daemon=True)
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


def has_lease(guard: Path) -> bool:
    """Stricter than `require_lease`, for a folder that a successor removes when it is done."""
    return _read(_own_lease(guard)) is not None


def _acquire(guard: Path, file: IO[bytes], progress: Callable[[], None]) -> Path:
    own, here = _own_lease(guard), f"{guard.name}-{node_id()}-"
    try:
        is_locked = lock(file, wait=False)
    except BlockingIOError:
        if not (remote := [each for each in _leases(guard) if not each.name.startswith(here)]):
            raise
        silent = _watch(remote, progress)
        is_locked = _lock_of_lost_node(guard, file, progress)
        _end(silent)
    while True:
        for lease in _leases(guard) if is_locked else []:
            # If its job were alive it would have the lock, unless someone has deleted that file.
            if lease.name.startswith(here) and _names_lock(lease, file):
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
    seen, start, has_told = _contents(leases), time.monotonic(), False
    while seen and (waited := time.monotonic() - start) < _TERM:
        if waited > 2 * _RENEWAL and not has_told:
            to_stderr(f"Waiting {_TERM:.0f} s to be sure that {leases[0].parent} is not in use.")
            has_told = True
        progress()
        time.sleep(_RENEWAL / 10)
        if not (now := _contents(seen)).items() <= seen.items():
            raise BlockingIOError
        seen = now
    return list(seen)


def _end(leases: list[Path]) -> None:
    for lease in leases:
        with contextlib.suppress(FileNotFoundError):
            lease.rename(_ended(lease))


def _lock_of_lost_node(guard: Path, file: IO[bytes], progress: Callable[[], None]) -> bool:
    """Take a lock that the file server has yet to free."""
    with contextlib.suppress(BlockingIOError):
        return lock(file, wait=False)
    to_stderr(f"Waiting up to {_LOCK_RECOVERY - _TERM:.0f} s for the file server to free {guard}.")
    deadline, seen = time.monotonic() + _LOCK_RECOVERY - _TERM, _contents(_leases(guard))
    while time.monotonic() < deadline:
        progress()
        time.sleep(_RENEWAL)
        with contextlib.suppress(BlockingIOError):
            return lock(file, wait=False)
        if not _contents(_leases(guard)).items() <= seen.items():  # It woke, or another came first.
            raise BlockingIOError
    raise UserError(
        f"a job on another node holds {guard}, and gives no sign of life. If it is suspended, let "
        "it end. If you know that it is gone, delete that file."
    )


def _renew(lease: Path, locked: IO[bytes]) -> None:
    with contextlib.suppress(OSError), lease.open("r+b") as file:
        file.write(_inode(locked) + os.urandom(8).hex().encode())


def _names_lock(lease: Path, locked: IO[bytes]) -> bool:
    """Whether the lease's job had locked this very file. On a full disk a lease stays empty."""
    return not (text := _read(lease)) or text.startswith(_inode(locked))


def _inode(file: IO[bytes]) -> bytes:
    return b"%d " % os.fstat(file.fileno()).st_ino


def _contents(leases: Iterable[Path]) -> dict[Path, bytes]:
    return {each: text for each in leases if (text := _read(each)) is not None}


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
