"""What a node must do to see, and to spare, the files of the other nodes.

An NFS client remembers for up to a minute that a name was missing. Opening the name's folder makes
it ask the server whether that folder has changed, and forget if so.
"""

import contextlib
import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from megatron.data.files import digest, refresh

#: In seconds. A mount with `nocto` ignores a refresh, and forgets after 60 by default.
_LONGEST_LAG = 65.0
#: In seconds. Another node's partial result counts as abandoned if it is unchanged for so long.
_LONGEST_PAUSE = 24 * 3600
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def node_id() -> str:
    """A name that processes share only if one kernel keeps their locks."""
    return digest([socket.gethostname(), _BOOT_ID.exists() and _BOOT_ID.read_text()])[:12]


def exists(path: Path) -> bool:
    """Like `Path.exists`, but it finds what another node has just made."""
    if path.exists():
        return True
    if path == path.parent or not exists(path.parent):
        return False
    refresh(path.parent)
    return path.exists()


def appears(path: Path, progress: Callable[[], None]) -> bool:
    """Wait for what another node has made. False means that the file system is not shared."""
    refresh(path.parent)  # The name may be remembered as that of a folder since renamed.
    deadline = time.monotonic() + _LONGEST_LAG
    while not (is_there := exists(path)) and time.monotonic() < deadline:
        progress()
        time.sleep(0.2)
    return is_there


def partial_path(path: Path) -> Path:
    """A new name under which to build `path`, a file or a folder."""
    return Path(f"{path}.{node_id()}-{uuid.uuid4().hex[:12]}.partial")


def remove_abandoned(path: Path) -> None:
    """Remove what killed builders of `path` have left. The caller holds the lock on building it.

    Some mounts keep locks to one node, so the lock proves nothing of the other nodes' builders.
    """
    ours = f"{path.name}.{node_id()}-"
    for partial in path.parent.glob(f"{path.name}.*.partial"):
        with contextlib.suppress(OSError):  # Its builder may be just finishing.
            if partial.name.startswith(ours) or _seconds_unchanged(partial) > _LONGEST_PAUSE:
                (shutil.rmtree if partial.is_dir() else os.remove)(partial)


def _seconds_unchanged(path: Path) -> float:
    return time.time() - max(each.stat().st_mtime for each in (path, *path.rglob("*")))
