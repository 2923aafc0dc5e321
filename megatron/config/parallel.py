"""How a run is spread over ranks and fitted into memory. None of it changes the maths."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from megatron.config.context_parallel import FORMS
from megatron.config.divisors import nearest_divisor, round_up
from megatron.config.errors import UserError
from megatron.config.fields import Config, flag, flag_name
from megatron.config.megatron_split import megatron_split
from megatron.config.topology import Topology

ScheduleName = Literal["gpipe", "1f1b", "interleaved", "zb-h1", "zb-v"]
ZeroStage = Literal[0, 1, 2, 3]

_SIZES = "tensor_model_parallel_size", "context_parallel_size", "pipeline_model_parallel_size"
_END_SIZES = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
_COUNTED_ENDS = "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"
#: The flags that make the first and last stages differ from the others.
UNEVEN = *_END_SIZES, *_COUNTED_ENDS
#: The two ways to say how many chunks a rank has.
INTERLEAVING = "num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank"

_LEAST_HIDDEN_TO_RECOMPUTE = 512
_LONGEST_PATTERN = 200


@dataclass(frozen=True, kw_only=True)
class ParallelConfig(Config):
    """Layout."""

    layout: Literal["manual", "auto"] = flag(
        "auto lets the planner choose TP, PP, the schedule, ZeRO, the micro-batch size and "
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
    pipeline_schedule: ScheduleName | None = flag(
        "The order of a pipeline's work; `megatron schedule` draws each. Unset: 1f1b.", None
    )
    pp_partition_method: str = flag(
        "What to balance over the stages: flops, parameters, uniform, or type:REGEX for the layers "
        "whose kind matches, as in type:transformer|embedding.",
        "type:transformer",
        metavar="METHOD",
    )
    num_layers_per_virtual_pipeline_stage: int | None = flag(
        "Interleave: give each rank several chunks of this many blocks.", None, at_least=1
    )
    num_virtual_stages_per_pipeline_rank: int | None = flag(
        "Interleave: give each rank this many chunks of blocks.", None, at_least=1, at_most=4096
    )
    decoder_first_pipeline_num_layers: int | None = flag(
        "Blocks on the first pipeline rank. The other ranks share the rest evenly.",
        None,
        at_least=1,
    )
    decoder_last_pipeline_num_layers: int | None = flag(
        "Blocks on the last pipeline rank. The other ranks share the rest evenly.", None, at_least=1
    )
    account_for_embedding_in_pipeline_split: bool = flag(
        "Count the embedding as a block, so that the first stage gets one block fewer.", False
    )
    account_for_loss_in_pipeline_split: bool = flag(
        "Count the head and loss as a block, so that the last stage gets one block fewer.", False
    )
    zero_stage: ZeroStage = flag(
        "Shard over the DP and CP ranks: 1 the optimizer's state, 2 the gradients too, 3 the "
        "weights too.",
        1,
    )
    use_distributed_optimizer: bool = flag("Megatron-LM's name for --zero-stage 1.", False)

    @property
    def schedule(self) -> ScheduleName:
        if self.pipeline_model_parallel_size == 1:
            return "1f1b"
        chunks = self.num_virtual_stages_per_pipeline_rank or 1
        interleaves = self.num_layers_per_virtual_pipeline_stage is not None or chunks > 1
        return self.pipeline_schedule or ("interleaved" if interleaves else "1f1b")

    @property
    def is_uneven(self) -> bool:
        """Whether the flags give the ends of the pipeline their own numbers of blocks."""
        return self.pipeline_model_parallel_size > 1 and bool(self.set_flags(*UNEVEN))

    @property
    def counted_ends(self) -> int:
        """How many of the embedding and the loss take the place of a block."""
        return len(self.set_flags(*_COUNTED_ENDS))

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

    def chunks(self, num_layers: int) -> int:
        """How many pieces of the model each pipeline rank holds."""
        size, pipe = self.num_layers_per_virtual_pipeline_stage, self.pipeline_model_parallel_size
        if self.schedule not in ("interleaved", "zb-v"):
            return 1
        if size is None:
            return self.num_virtual_stages_per_pipeline_rank or 2
        places = num_layers + self.counted_ends
        if places % (size * pipe):
            raise UserError(
                f"--num-layers-per-virtual-pipeline-stage {size} on {pipe} stages needs a multiple "
                f"of {size * pipe} layers, not {places}"
                + " with those of the --account-for flags"
                * bool(self.counted_ends)
                + ". Drop the flag, or use --num-layers "
                f"{round_up(places, size * pipe) - self.counted_ends}."
            )
        return places // (size * pipe)

    def stage_blocks(self, num_layers: int) -> list[range] | None:
        """Each stage's blocks, or None if the flags leave them to --pp-partition-method."""
        chunks = self.chunks(num_layers)
        if not self.is_uneven:
            return None
        split = megatron_split(
            num_layers,
            self.pipeline_model_parallel_size,
            chunks,
            first=self.decoder_first_pipeline_num_layers,
            last=self.decoder_last_pipeline_num_layers,
            counts_embedding=self.account_for_embedding_in_pipeline_split,
            counts_loss=self.account_for_loss_in_pipeline_split,
        )
        return list(split.values())

    def check(self) -> None:
        if self.use_distributed_optimizer and self.zero_stage == 0:
            self.at_most_one("use_distributed_optimizer", "zero_stage")
        self.at_most_one(*INTERLEAVING)
        if self.pipeline_schedule not in (None, "interleaved"):
            self.at_most_one("pipeline_schedule", *INTERLEAVING)
        self._check_end_sizes()
        if self.tensor_model_parallel_size % self.expert_tensor_size:
            raise UserError(
                f"--expert-tensor-parallel-size {self.expert_tensor_size} must divide "
                f"--tensor-model-parallel-size {self.tensor_model_parallel_size}. Set it to 1, and "
                "spread the experts with --expert-model-parallel-size. The run is the same."
            )
        for name in (name for name in self.cp_comm_type if name.lower() not in FORMS):
            raise UserError(f"--cp-comm-type has {name!r}. Use one of {', '.join(FORMS)}.")
        method = self.pp_partition_method
        if method.lower() not in ("flops", "parameters", "uniform") and not _is_pattern(method):
            raise UserError(
                f"--pp-partition-method {method!r} is not flops, parameters, uniform or type: with "
                "a valid regular expression, such as type:transformer|embedding."
            )

    def unused_flags(self) -> list[str]:
        names = ["use_distributed_optimizer"] if self.zero_stage > 1 else []
        if self.tensor_model_parallel_size == 1:
            names += ["sequence_parallel"]
        if self.context_parallel_size == 1:
            names += ["cp_comm_type"]
        if self.pipeline_model_parallel_size == 1:
            names += ["pipeline_schedule", "pp_partition_method", *INTERLEAVING, *UNEVEN]
        if self.is_uneven:
            names += ["pp_partition_method"]
        return self.set_flags(*names)

    def _check_end_sizes(self) -> None:
        for name in filter(self.is_set, _END_SIZES):
            for other in _COUNTED_ENDS:
                self.at_most_one(name, other)
            if self.num_layers_per_virtual_pipeline_stage:
                raise UserError(
                    f"under {flag_name(name)} the chunks differ in size, so use "
                    "--num-virtual-stages-per-pipeline-rank in place of "
                    "--num-layers-per-virtual-pipeline-stage."
                )
            if self.schedule == "zb-v":
                raise UserError(
                    f"zb-v has both ends of the model on one rank, so {flag_name(name)} does not "
                    "apply. Use the --account-for flags, or another --pipeline-schedule."
                )


def _is_pattern(method: str) -> bool:
    prefix, _, pattern = method.partition(":")
    if prefix.lower() != "type" or len(pattern) > _LONGEST_PATTERN:
        return False
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


@dataclass(frozen=True, kw_only=True)
class ComputeConfig(Config):
    """Recomputation and kernels."""

    checkpoint_activations: bool = flag("Recompute each block's forward in backward.", False)
    recompute_granularity: Literal["full", "selective"] | None = flag(
        "What backward recomputes: full is whole blocks, selective all but the linear layers.", None
    )
    recompute_activations: bool = flag("Short for --recompute-granularity selective.", False)
    recompute_method: Literal["uniform", "block"] = flag(
        "Which blocks to recompute, with N from --recompute-num-layers: uniform is all, N at a "
        "time; block is the first N of each stage.",
        "uniform",
    )
    checkpoint_num_layers: int = flag(
        "The number of blocks that --recompute-method takes as N.",
        1,
        aliases=("--recompute-num-layers",),
        at_least=1,
    )
    attention_backend: Literal["auto", "softmax"] = flag(
        "auto is the fastest attention kernel. softmax stores the scores, so its memory grows with "
        "the square of the sequence length.",
        "auto",
    )
    cuda_graph_impl: Literal["none", "local", "transformer_engine", "full_iteration"] = flag(
        "Whether to use CUDA graphs. none launches every kernel from Python. Megatron's other "
        "values all mean our graphs, used where shapes repeat and no message lies inside a layer.",
        "local",
    )
    tf32: bool = flag("On Ampere and later GPUs, multiply float32 matrices in TF32.", False)
    deterministic_mode: bool = flag("Make GPU runs repeat bit for bit, at some cost.", False)

    @property
    def allows_graphs(self) -> bool:
        return self.cuda_graph_impl != "none"

    @property
    def recompute_blocks(self) -> bool:
        return self.checkpoint_activations or self.recompute_granularity == "full"

    @property
    def recompute_attention(self) -> bool:
        return self.recompute_activations or self.recompute_granularity == "selective"

    def recomputes_linear_inputs(self, hidden_size: int, on_cpu: bool) -> bool:
        """Whether to recompute norm and activation outputs, which is cheap in a wide CPU model."""
        is_cheap = on_cpu and hidden_size >= _LEAST_HIDDEN_TO_RECOMPUTE
        return self.recompute_attention or (is_cheap and not self.recompute_blocks)

    def check(self) -> None:
        if self.recompute_blocks and self.recompute_attention:
            self.at_most_one(
                "checkpoint_activations", "recompute_granularity", "recompute_activations"
            )

    def unused_flags(self) -> list[str]:
        if self.recompute_blocks:
            return []
        return self.set_flags("recompute_method", "checkpoint_num_layers")
