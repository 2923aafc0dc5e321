"""The limit on open files, which counts sockets too. Its usual soft value is 1,024."""

import contextlib
import os
import resource
import sys

from megatron.config.errors import UserError
from megatron.config.launch import Launch
from megatron.launch.rendezvous import launcher_holds_store

#: Each rank's training thread and its watchdog connect to the store.
_CONNECTIONS_A_RANK = 2
#: For a rank's own sockets, pipes and files.
_OWN_FILES = 128


def raise_soft_limit() -> int:
    """Raises the soft limit to the hard one, and returns that."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS has an infinite hard limit, and refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard


def allow_open_files(place: Launch) -> None:
    """Raises the soft limit, and refuses a hard one too low for the store."""
    hard = raise_soft_limit()
    if place.rank or place.address is None:
        return
    needed = _CONNECTIONS_A_RANK * place.world_size + _OWN_FILES
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise UserError(
            f"{place.world_size:,} ranks need {needed:,} open files on rank 0's node, where they "
            f"meet, but its hard limit (ulimit -Hn) is {hard:,}. Have that raised: with nofile in "
            "/etc/security/limits.conf, LimitNOFILE in slurmd's service, or a container's "
            "--ulimit nofile. Under SLURM, try srun --propagate=NONE first."
        )
    if launcher_holds_store() and sys.platform == "linux":
        with contextlib.suppress(OSError):  # a launcher outside our container, or another user's
            _, its_hard = resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE)
            resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (its_hard, its_hard))
