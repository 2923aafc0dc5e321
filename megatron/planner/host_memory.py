"""The most memory that this process and its neighbours can ever get."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

#: By the controller's name in /proc/self/cgroup, which version 2 leaves empty: mount and file.
_LIMIT_FILES = {
    "": ("sys/fs/cgroup", "memory.max"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


def host_memory(root: Path = Path("/")) -> int:
    """The bytes of RAM, or less under a limit of SLURM or a container, plus swap."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    swap = re.search(r"SwapTotal:\s*(\d+) kB", _read(root / "proc/meminfo"))
    return min([physical, *_cgroup_limits(root)]) + (1024 * int(swap[1]) if swap else 0)


def _cgroup_limits(root: Path) -> Iterator[int]:
    """The memory limits of this process's cgroups, and of all those above them."""
    for controller, path in re.findall(
        r"(?m)^\d+:(|memory):/(.*)", _read(root / "proc/self/cgroup")
    ):
        mount, file = _LIMIT_FILES[controller]
        for group in path, *PurePosixPath(path).parents:
            if (limit := _read(root / mount / group / file).strip()).isdecimal():
                yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
