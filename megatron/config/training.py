"""All the settings of a training run, and the checks that span their sections."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron.config.batch import RUN_LENGTHS
from megatron.config.data import DataConfig
from megatron.config.engine import EngineConfig
from megatron.config.errors import Problems, UserError
from megatron.config.job import JobConfig
from megatron.config.optimizer import LearningRateConfig, OptimizerConfig
from megatron.config.run import CheckpointConfig, DeepSpeedConfig, RunConfig


@dataclass(frozen=True, kw_only=True)
class TrainConfig(JobConfig):
    """Train a GPT. Run it alone, under srun or torchrun, or with --nproc."""

    command = "pretrain"

    data: DataConfig
    optimizer: OptimizerConfig
    learning_rate: LearningRateConfig
    run: RunConfig
    checkpoint: CheckpointConfig
    deepspeed: DeepSpeedConfig

    @property
    def engine(self) -> EngineConfig:
        return self._engine(
            seed=self.run.seed,
            optimizer=None if self.run.eval_only else self.optimizer,
            validates=self.run.eval_iters > 0,
            logs_zeros=self.logging.log_num_zeros_in_grad,
            logs_weight_norm=self.logging.log_params_norm,
            deepspeed_config=self.deepspeed.deepspeed_config if self.deepspeed.deepspeed else None,
            **self._work(),
        )

    def _work(self) -> dict[str, Any]:
        """The fields of `engine` that describe this command's batches."""
        return {"has_fixed_shape": True, "document_masks": (self.data.reset_attention_mask,)}

    @property
    def pretrained(self) -> str | None:
        return self.checkpoint.pretrained_checkpoint

    @property
    def saves(self) -> bool:
        return self.checkpoint.save is not None and not self.run.eval_only

    @classmethod
    def omissions(cls, flags: Mapping[str, Any]) -> list[str]:
        problems = []
        if all(flags.get(name) is None for name in RUN_LENGTHS):
            problems += ["say how long to train: --train-iters, --train-samples or --train-tokens."]
        if flags.get("lr") is None:
            problems += ["add the required --lr."]
        return [] if flags.get("eval_only") else problems

    def check(self) -> None:
        super().check()
        if self.run.eval_only:
            return
        if problems := self.omissions(dict(self.flags())):
            raise Problems(*problems)
        in_iterations = self.learning_rate.set_flags(
            "lr_decay_iters", "lr_warmup_iters", "lr_wsd_decay_iters"
        )
        if self.batch.rampup_batch_size and in_iterations:
            raise UserError(
                f"{in_iterations[0]} has no fixed length under --rampup-batch-size. "
                f"Use {in_iterations[0].replace('iters', 'samples')}."
            )

    def unused_flags(self) -> list[str]:
        unused = super().unused_flags()
        if self.checkpoint.no_load_optim and "--deepspeed" in unused:
            unused.remove("--deepspeed")  # it keeps the learning rate's progress
        if self.model.positions != "absolute":
            unused += self.data.set_flags("reset_position_ids")
        if self.checkpoint.load is None:
            unused += self.learning_rate.set_flags(
                "override_lr_scheduler", "use_checkpoint_lr_scheduler"
            )
        elif self.optimizer.optimizer != "muon":
            unused += self.checkpoint.set_flags("switch_to_muon")
        if self.run.eval_only:
            for section in self.optimizer, self.learning_rate:
                unused += section.set_flags(*dict(section.flags()))
            unused += self.checkpoint.saving_flags()
            unused += self.run.set_flags("exit_interval", "exit_duration_in_mins")
            unused += self.run.set_flags("check_replicas_interval")
            unused += self.logging.set_flags("log_interval", "metrics_file", "profile")
            unused += self.logging.set_flags("log_params_norm", "log_num_zeros_in_grad")
        return unused
