"""Where the ranks run, and what their launcher told them."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from megatron.config.errors import UserError
from megatron.config.fields import Config, flag


@dataclass(frozen=True)
class Launch:
    """This process's place in the job."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    #: Where the ranks of --nproc meet. A launcher's meet at MASTER_ADDR.
    meeting_file: Path | None = None
    #: The wall clock when the user's command was read.
    started: float = field(default_factory=time.time)


@dataclass(frozen=True, kw_only=True)
class LaunchConfig(Config):
    """Processes and devices."""

    nproc: int | None = flag(
        "Start this many ranks on this machine. Leave it out under a launcher.",
        None,
        at_least=1,
        at_most=256,
    )
    device: Literal["auto", "cpu", "cuda"] = flag("auto takes the GPUs, if there are any.", "auto")
    distributed_backend: Literal["nccl", "gloo"] = flag(
        "nccl means Gloo for CPU ranks, with shared memory between those on one host. gloo is "
        "Gloo alone, and lets several ranks share a GPU.",
        "nccl",
    )
    distributed_timeout_minutes: float = flag(
        "How long a rank waits for a message.", 30, above=0, at_most=100_000
    )
    local_rank: int | None = flag(
        "This rank's number on its machine. Launchers pass it.",
        None,
        aliases=("--local_rank",),
        at_least=-1,
    )

    def launch(self, environ: Mapping[str, str]) -> Launch:
        """Read the variables of torchrun and of the deepspeed launcher.

        With --nproc, this is the place of the first of the ranks yet to be started.
        """
        world_size = _number(environ, "WORLD_SIZE", default=1)
        if world_size == 1:
            return Launch(world_size=self.nproc or 1, local_size=self.nproc or 1)
        if self.nproc is not None:
            raise UserError(f"a launcher has already started {world_size} ranks. Drop --nproc.")
        if missing := [
            name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in environ
        ]:
            raise UserError(
                f"WORLD_SIZE is {world_size}, but {' and '.join(missing)} are not set. "
                "Start the job with torchrun, or unset WORLD_SIZE."
            )
        rank = _number(environ, "RANK", default=0)
        if rank >= world_size:
            raise UserError(f"RANK is {rank}, but must be below WORLD_SIZE, which is {world_size}.")
        local_rank = _number(environ, "LOCAL_RANK", default=0)
        if self.local_rank is not None and self.local_rank >= 0:
            local_rank = self.local_rank
        local_size = _number(environ, "LOCAL_SIZE", default=local_rank + 1)
        return Launch(
            rank, world_size, local_rank, _number(environ, "LOCAL_WORLD_SIZE", local_size)
        )


def _number(environ: Mapping[str, str], name: str, default: int) -> int:
    text = environ.get(name, str(default)).strip()
    if not text.isdecimal():
        raise UserError(f"the variable {name} is {text!r}. Set it to a whole number, or unset it.")
    return int(text)
