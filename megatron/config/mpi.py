"""What mpirun tells a process about its job."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from megatron.config.slurm import PORTS
from megatron.config.variables import number

#: Each MPI's variables for the rank, the world size, the local rank and the local size.
_VARIABLES = (
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    [f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],  # MPICH and Intel MPI
)
LOCAL_RANKS = [local_rank for _, _, local_rank, _ in _VARIABLES]


def feigns_terminal(environ: Mapping[str, str]) -> bool:
    """Open MPI gives each rank a terminal to write to, even if the output goes on to a file."""
    return "OMPI_COMM_WORLD_RANK" in environ


@dataclass(frozen=True)
class MpiProcess:
    """One of the several processes that an mpirun has started."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    #: The rendezvous port. All ranks derive the same, and a job with a name gets its own.
    port: int

    @classmethod
    def of(cls, environ: Mapping[str, str]) -> Self | None:
        for names in _VARIABLES:
            _, size, _, local_size = names
            if size == "PMI_SIZE" and local_size not in environ:
                continue  # `srun --mpi=pmi2` sets it too, and has variables of its own.
            if number(environ, size, default=1) > 1:
                job = f"{environ.get('PMIX_NAMESPACE')} {environ.get('SLURM_JOB_ID')}"
                port = PORTS[zlib.crc32(job.encode(errors="replace")) % len(PORTS)]
                rank, ranks, local_rank, local_ranks = (number(environ, name) for name in names)
                return cls(rank, ranks, local_rank, local_ranks, port)
        return None
