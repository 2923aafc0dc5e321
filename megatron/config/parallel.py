"""How a run is spread over ranks and fitted into memory. None of it changes the maths."""

import re
from dataclasses import dataclass
from typing import Literal

from megatron.config.divisors import round_up
from megatron.config.errors import UserError
from megatron.config.fields import Config, flag, flag_name
from megatron.config.megatron_split import megatron_split
from megatron.config.mesh import MeshConfig

ScheduleName = Literal["gpipe", "1f1b", "interleaved", "zb-h1", "zb-v"]
ZeroStage = Literal[0, 1, 2, 3]

_END_SIZES = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
_COUNTED_ENDS = "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"
#: The flags that make the first and last stages differ from the others.
UNEVEN = *_END_SIZES, *_COUNTED_ENDS
#: The two ways to say how many chunks a rank has.
INTERLEAVING = "num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank"

_LEAST_HIDDEN_TO_RECOMPUTE = 512
_LONGEST_PATTERN = 200


@dataclass(frozen=True, kw_only=True)
class ParallelConfig(MeshConfig):
    """Layout."""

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
        super().check()
        if self.use_distributed_optimizer and self.zero_stage == 0:
            self.at_most_one("use_distributed_optimizer", "zero_stage")
        self.at_most_one(*INTERLEAVING)
        if self.pipeline_schedule not in (None, "interleaved"):
            self.at_most_one("pipeline_schedule", *INTERLEAVING)
        self._check_end_sizes()
        method = self.pp_partition_method
        if method.lower() not in ("flops", "parameters", "uniform") and not _is_pattern(method):
            raise UserError(
                f"--pp-partition-method {method!r} is not flops, parameters, uniform or type: with "
                "a valid regular expression, such as type:transformer|embedding."
            )

    def unused_flags(self) -> list[str]:
        names = ["use_distributed_optimizer"] if self.zero_stage > 1 else []
        names += self._idle_fields()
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
