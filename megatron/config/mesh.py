"""The flags that size the mesh of ranks. `ParallelConfig` builds on them."""

import math
from dataclasses import dataclass
from typing import Literal

from megatron.config.context_parallel import FORMS
from megatron.config.divisors import nearest_divisor, round_up
from megatron.config.errors import UserError
from megatron.config.fields import Config, flag, flag_name
from megatron.config.topology import Topology

_SIZES = "tensor_model_parallel_size", "context_parallel_size", "pipeline_model_parallel_size"


@dataclass(frozen=True, kw_only=True)
class MeshConfig(Config):
    """How many ranks share a layer, a sample, the experts and the pipeline."""

    layout: Literal["manual", "auto"] = flag(
        "auto lets the planner choose TP, CP, PP, EP, the schedule, ZeRO, the micro-batch size and "
        "recomputation for the job's ranks. It keeps the global batch, and those that you give.",
        "manual",
    )
    tensor_model_parallel_size: int = flag("Ranks that share each layer (TP).", 1, at_least=1)
    pipeline_model_parallel_size: int = flag(
        "Pipeline stages (PP). The remaining factor of the ranks is data parallel (DP).",
        1,
        at_least=1,
    )
    context_parallel_size: int = flag(
        "Ranks that share each sample's positions, in all layers (CP).", 1, at_least=1
    )
    cp_comm_type: tuple[str, ...] = flag(
        "How attention spans the CP ranks, for all layers or for each. a2a swaps positions for "
        "heads. p2p, allgather and a2a+p2p all gather the keys and values. Unset: a2a if CP "
        "divides a TP rank's key heads.",
        (),
        metavar="TYPE",
    )
    expert_model_parallel_size: int = flag(
        "Ranks of a stage that share out a layer's experts (EP). It adds no ranks.", 1, at_least=1
    )
    expert_tensor_parallel_size: int | None = flag(
        "TP ranks that share each expert (ETP). Unset: all of them.", None, at_least=1
    )
    sequence_parallel: bool = flag(
        "Also split norms, dropout and the residual stream over the TP ranks, by position.", False
    )

    @property
    def splits_sequence(self) -> bool:
        return self.sequence_parallel and self.tensor_model_parallel_size > 1

    @property
    def length_multiple(self) -> int:
        """What a row's length must be a multiple of, so that the ranks can share its tokens."""
        context = self.context_parallel_size
        tensor = self.tensor_model_parallel_size if self.splits_sequence else 1
        return tensor if context == 1 else context * math.lcm(2, tensor)

    @property
    def replica_size(self) -> int:
        """The ranks that work on the same samples."""
        return math.prod(getattr(self, name) for name in _SIZES)

    @property
    def expert_tensor_size(self) -> int:
        return self.expert_tensor_parallel_size or self.tensor_model_parallel_size

    @property
    def least_ranks(self) -> int:
        """A job's ranks must be a multiple of this."""
        experts = self.expert_model_parallel_size * self.expert_tensor_size
        stage = math.lcm(self.tensor_model_parallel_size * self.context_parallel_size, experts)
        return stage * self.pipeline_model_parallel_size

    def topology(self, world_size: int) -> Topology:
        if world_size % self.replica_size:
            raise self._misfit(world_size)
        tensor, context, pipe = (getattr(self, name) for name in _SIZES)
        ep, etp = self.expert_model_parallel_size, self.expert_tensor_parallel_size
        if world_size % self.least_ranks:
            fitting = math.gcd(world_size // pipe // self.expert_tensor_size, ep)
            raise UserError(
                f"--expert-model-parallel-size {ep} needs a multiple of {self.least_ranks} ranks "
                f"under this layout, but the job has {world_size}. Start "
                f"{round_up(world_size, self.least_ranks)} (on one machine, with --nproc), or set "
                f"it to {fitting}."
            )
        data = world_size // self.replica_size
        return Topology(pp=pipe, dp=data, cp=context, tp=tensor, ep=ep, expert_tp=etp)

    def _misfit(self, world_size: int) -> UserError:
        names = [name for name in _SIZES if name != "context_parallel_size" or self.is_set(name)]
        flags = " x ".join(f"{flag_name(name)} {getattr(self, name)}" for name in names)
        fitting, left = [], world_size
        for name in names[:-1]:
            fitting.append(math.gcd(left, getattr(self, name)))
            left //= fitting[-1]
        return UserError(
            f"{flags} needs a multiple of {self.replica_size} ranks, but the job has {world_size}. "
            f"Start {round_up(world_size, self.replica_size)} (on one machine, with --nproc), or "
            f"set those sizes to {', '.join(map(str, fitting))} and "
            f"{nearest_divisor(left, self.pipeline_model_parallel_size)}."
        )

    def check(self) -> None:
        if self.tensor_model_parallel_size % self.expert_tensor_size:
            raise UserError(
                f"--expert-tensor-parallel-size {self.expert_tensor_size} must divide "
                f"--tensor-model-parallel-size {self.tensor_model_parallel_size}. Set it to 1, and "
                "spread the experts with --expert-model-parallel-size. The run is the same."
            )
        for name in (name for name in self.cp_comm_type if name.lower() not in FORMS):
            raise UserError(f"--cp-comm-type has {name!r}. Use one of {', '.join(FORMS)}.")

    def _idle_fields(self) -> list[str]:
        """The flags that the others leave without effect."""
        names = []
        if self.tensor_model_parallel_size == 1:
            names += ["sequence_parallel"]
        if self.context_parallel_size == 1:
            names += ["cp_comm_type"]
        return names
