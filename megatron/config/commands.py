"""The flags of the smaller commands. Some take them beside those of a training run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from megatron.config.errors import UserError
from megatron.config.fields import Config, flag
from megatron.config.launch import LaunchConfig, local_rank_flag
from megatron.config.outputs import OVERWRITE, require_image
from megatron.config.parallel import UNEVEN, ParallelConfig, ScheduleName

_MOST_DRAWN_PASSES = 20_000


@dataclass(frozen=True, kw_only=True)
class DemoConfig(Config):
    """Train a small GPT on Python's standard library, showing each command."""

    folder: Path = flag("Folder to work in. A second run resumes there.", Path("megatron-demo"))
    train_iters: int = flag("Updates to train for.", 200, at_least=1)
    overwrite: bool = flag("Replace another corpus, tokenizer or dataset in --folder.", False)


@dataclass(frozen=True, kw_only=True)
class DoctorConfig(Config):
    """Check a device's kernels, and time its arithmetic and a short run. It needs no data."""

    report: Path | None = flag(
        "Also write the findings to a JSON file, for a bug report or `megatron plan "
        "--calibration`.",
        None,
        metavar="FILE",
    )
    overwrite: bool = flag("Replace an existing report.", False)
    device: Literal["auto", "cpu", "cuda"] = flag("What to check. auto prefers a GPU.", "auto")
    local_rank: int | None = local_rank_flag()


@dataclass(frozen=True, kw_only=True)
class VerifyConfig(Config):
    """Run a few steps under a training command's layout and in one process, and compare them."""

    steps: int = flag("Updates to compare.", 3, at_least=1, at_most=1000)
    scale_down: bool = flag(
        "Keep the layout and the architecture, but use a tiny model, batch and mock data.", False
    )


@dataclass(frozen=True, kw_only=True)
class BandwidthConfig(Config):
    """Measure the collectives of a layout's TP, CP, PP and DP groups."""

    nproc: int | None = flag(
        "Start this many ranks on this machine. Leave it out under a launcher.",
        None,
        at_least=1,
        at_most=256,
    )
    tensor_model_parallel_size: int = flag("Ranks in a TP group.", 1, at_least=1)
    context_parallel_size: int = flag("Ranks in a CP group.", 1, at_least=1)
    pipeline_model_parallel_size: int = flag("Ranks in a PP group.", 1, at_least=1)
    megabytes: int = flag("Size of each rank's buffer.", 256, at_least=1, at_most=4096)
    device: Literal["auto", "cpu", "cuda"] = flag("Where ranks run. auto prefers GPUs.", "auto")
    distributed_backend: Literal["nccl", "gloo"] = flag("The library to measure.", "nccl")
    local_rank: int | None = local_rank_flag()

    @property
    def launch(self) -> LaunchConfig:
        return LaunchConfig(
            nproc=self.nproc,
            device=self.device,
            distributed_backend=self.distributed_backend,
            local_rank=self.local_rank,
        )

    @property
    def parallel(self) -> ParallelConfig:
        return ParallelConfig(
            tensor_model_parallel_size=self.tensor_model_parallel_size,
            context_parallel_size=self.context_parallel_size,
            pipeline_model_parallel_size=self.pipeline_model_parallel_size,
        )


@dataclass(frozen=True, kw_only=True)
class IndexConfig(Config):
    """Build the sample indexes of a training command ahead of it, without GPUs."""

    world_size: int | None = flag(
        "Ranks in the job. It matters only without --global-batch-size, or for the cyclic order.",
        None,
        at_least=1,
    )


@dataclass(frozen=True, kw_only=True)
class SamplesConfig(IndexConfig):
    """Print the text of one iteration of a training command, following --load's history.

    For post-training, name the command first: megatron samples sft FLAGS --iteration N.
    """

    iteration: int = flag("The iteration to print, counted from 1 as in the log.", at_least=1)
    json: bool = flag("Print token ids as JSON, in place of the text.", False)


@dataclass(frozen=True, kw_only=True)
class InspectConfig(Config):
    """Describe a checkpoint, a folder of them or a dataset, and check all its contents."""

    path: Path = flag("A checkpoint, a folder of them, or a dataset's prefix.", positional=True)
    quick: bool = flag("Check the manifest or the index, and do not read the rest.", False)


def _as_in_a_run(name: str) -> Any:
    declared = ParallelConfig.__dataclass_fields__[name]
    return field(default=declared.default, metadata=declared.metadata)


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig(Config):
    """Draw a pipeline schedule, with forward, input gradient and weight gradient equally long."""

    pipeline_schedule: ScheduleName = flag("The schedule to draw.", "1f1b")
    pipeline_model_parallel_size: int = flag("Pipeline ranks.", 4, at_least=1, at_most=128)
    micro_batches: int = flag("Micro-batches in a step.", 8, at_least=1)
    chunks: int | None = flag("Chunks a rank, if interleaved. Unset: 2.", None, at_least=1)
    num_layers: int | None = flag(
        "Also list which of so many blocks each rank holds.", None, at_least=1, at_most=10_000
    )
    decoder_first_pipeline_num_layers: int | None = _as_in_a_run(
        "decoder_first_pipeline_num_layers"
    )
    decoder_last_pipeline_num_layers: int | None = _as_in_a_run("decoder_last_pipeline_num_layers")
    account_for_embedding_in_pipeline_split: bool = _as_in_a_run(
        "account_for_embedding_in_pipeline_split"
    )
    account_for_loss_in_pipeline_split: bool = _as_in_a_run("account_for_loss_in_pipeline_split")
    output: Path | None = flag("Also write an image: .png, .svg or .pdf.", None)
    overwrite: bool = flag(OVERWRITE, False)

    @property
    def stages_a_rank(self) -> int:
        return self.chunks or (2 if self.pipeline_schedule in ("interleaved", "zb-v") else 1)

    @property
    def parallel(self) -> ParallelConfig:
        return ParallelConfig(
            pipeline_model_parallel_size=self.pipeline_model_parallel_size,
            pipeline_schedule=self.pipeline_schedule,
            num_virtual_stages_per_pipeline_rank=self.chunks,
            **{name: getattr(self, name) for name in UNEVEN},
        )

    def check(self) -> None:
        if (uneven := self.set_flags(*UNEVEN)) and not self.num_layers:
            raise UserError(f"{uneven[0]} needs the number of blocks. Add --num-layers.")
        if self.chunks and self.pipeline_schedule != "interleaved":
            raise UserError("--chunks belongs to --pipeline-schedule interleaved. Drop it.")
        require_image(self.output)
        passes = self.pipeline_model_parallel_size * self.stages_a_rank * self.micro_batches
        if passes > _MOST_DRAWN_PASSES:
            raise UserError(
                f"{passes:,} forward passes are more than the {_MOST_DRAWN_PASSES:,} that can be "
                "drawn. Use fewer --micro-batches."
            )
