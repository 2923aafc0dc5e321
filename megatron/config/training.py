"""All the settings of a training run, and the checks that span their sections."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, Self

from megatron.config.batch import BatchConfig, DefaultSize
from megatron.config.data import DataConfig
from megatron.config.divisors import round_up
from megatron.config.errors import UserError
from megatron.config.fields import Config
from megatron.config.launch import LaunchConfig
from megatron.config.model import ModelConfig
from megatron.config.optimizer import LearningRateConfig, OptimizerConfig, PrecisionConfig
from megatron.config.parallel import ComputeConfig, ParallelConfig
from megatron.config.plan import MemoryCheckConfig
from megatron.config.run import CheckpointConfig, DeepSpeedConfig, LoggingConfig, RunConfig
from megatron.config.tokenizer import TokenizerConfig
from megatron.config.topology import Topology


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Config):
    """Train a GPT. Run it alone, under srun or torchrun, or with --nproc."""

    command: ClassVar[str] = "pretrain"

    model: ModelConfig
    batch: BatchConfig
    data: DataConfig
    tokenizer: TokenizerConfig
    parallel: ParallelConfig
    compute: ComputeConfig
    memory_check: MemoryCheckConfig
    launch: LaunchConfig
    optimizer: OptimizerConfig
    learning_rate: LearningRateConfig
    precision: PrecisionConfig
    run: RunConfig
    checkpoint: CheckpointConfig
    logging: LoggingConfig
    deepspeed: DeepSpeedConfig

    @property
    def saves(self) -> bool:
        return self.checkpoint.save is not None and not self.run.eval_only

    @property
    def ema_decay(self) -> float | None:
        """The decay of the weights' moving average, or None if the run keeps none."""
        return None

    def on(self, topology: Topology) -> Self:
        """These settings checked against a layout, with the default batch size filled in."""
        size = self.batch.global_batch_size or DefaultSize(
            self.batch.micro_batch_size * topology.dp
        )
        batch = dataclasses.replace(self.batch, global_batch_size=size)
        batch.check_split(topology.dp)
        return dataclasses.replace(self, batch=batch)

    def check(self) -> None:
        self.model.check_split(self.parallel.tensor_model_parallel_size)
        self.parallel.chunks(self.model.num_layers)
        longest, length = self.model.max_position_embeddings, self.batch.seq_length
        if longest is not None and longest < length:
            raise UserError(
                f"--seq-length {length} is above --max-position-embeddings {longest}. "
                f"Use --max-position-embeddings {length}."
            )
        tensor = self.parallel.tensor_model_parallel_size
        if self.parallel.splits_sequence and length % tensor:
            raise UserError(
                f"--sequence-parallel cannot share --seq-length {length} among {tensor} TP ranks. "
                f"Drop the flag, or use --seq-length {round_up(length, tensor)}."
            )
        if self.run.eval_only:
            return
        if not self.batch.set_flags("train_iters", "train_samples", "train_tokens"):
            raise UserError(
                "say how long to train: --train-iters, --train-samples or --train-tokens."
            )
        if self.learning_rate.lr is None:
            raise UserError("add the required --lr.")
        in_iterations = self.learning_rate.set_flags(
            "lr_decay_iters", "lr_warmup_iters", "lr_wsd_decay_iters"
        )
        if self.batch.rampup_batch_size and in_iterations:
            raise UserError(
                f"{in_iterations[0]} has no fixed length under --rampup-batch-size. "
                f"Use {in_iterations[0].replace('iters', 'samples')}."
            )

    def unused_flags(self) -> list[str]:
        sections: list[Config] = [getattr(self, field.name) for field in dataclasses.fields(self)]
        unused = [name for section in sections for name in section.unused_flags()]
        if self.checkpoint.no_load_optim and "--deepspeed" in unused:
            unused.remove("--deepspeed")  # it keeps the learning rate's progress
        if self.model.positions != "absolute":
            unused += self.data.set_flags("reset_position_ids")
        if self.checkpoint.load is None:
            unused += self.learning_rate.set_flags(
                "override_lr_scheduler", "use_checkpoint_lr_scheduler"
            )
        if self.run.eval_only:
            for section in self.optimizer, self.learning_rate:
                unused += section.set_flags(*dict(section.flags()))
            unused += self.checkpoint.saving_flags()
            unused += self.run.set_flags("exit_interval", "exit_duration_in_mins")
            unused += self.run.set_flags("check_replicas_interval")
            unused += self.logging.set_flags("log_interval", "metrics_file", "profile")
            unused += self.logging.set_flags("log_params_norm", "log_num_zeros_in_grad")
        return unused
