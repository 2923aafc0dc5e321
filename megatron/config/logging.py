"""What a run reports, and where to."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron.config.errors import UserError
from megatron.config.fields import Config, flag

LogLevel = Literal["debug", "info", "warning", "error", "critical"]


@dataclass(frozen=True, kw_only=True)
class LoggingConfig(Config):
    """Logging."""

    log_interval: int = flag("Iterations between log lines.", 100, at_least=1)
    log_params_norm: bool = flag("Also log the norm of the weights.", False)
    log_num_zeros_in_grad: bool = flag("Also log how many gradients are zero.", False)
    metrics_file: Path | None = flag(
        "Append one line of JSON an iteration to this file, with the results of its evaluations.",
        None,
    )
    log_path: Path | None = flag("Folder to write the settings to, as args_<time>.txt.", None)
    profile: Path | None = flag(
        "Trace this run's third iteration with torch's profiler, into this folder.",
        None,
        bare=Path("profile"),
    )
    log_level: LogLevel = flag("Which notices the reporting rank prints.", "info")
    log_level_replica: LogLevel = flag("Which notices the other ranks print.", "error")
    tensorboard_dir: Path | None = flag("Folder to write TensorBoard events to.", None)
    tensorboard_log_interval: int = flag(
        "Iterations between points in TensorBoard and Weights & Biases.", 1, at_least=1
    )
    log_timers_to_tensorboard: bool = flag("Chart times and throughput in TensorBoard.", False)
    log_batch_size_to_tensorboard: bool = flag("Chart the batch size in TensorBoard.", False)
    log_validation_ppl_to_tensorboard: bool = flag("Chart the validation perplexity.", False)
    no_log_learning_rate_to_tensorboard: bool = flag(
        "Do not chart the learning rate.", False, aliases=("--no-log-learnig-rate-to-tensorboard",)
    )
    no_log_loss_scale_to_tensorboard: bool = flag("Do not chart the loss scale.", False)
    wandb_project: str | None = flag("Log to this project of Weights & Biases.", None)
    wandb_exp_name: str | None = flag(
        "The run's name in Weights & Biases.", None, aliases=("--wandb-name",)
    )
    wandb_entity: str | None = flag("The user or team that owns --wandb-project.", None)
    wandb_save_dir: Path | None = flag(
        "Folder for the files of Weights & Biases. Unset: wandb in --save, or the library's own.",
        None,
    )

    def check(self) -> None:
        if set(self.wandb_project or "") & set("/\\#?%:"):
            raise UserError(
                "wandb allows none of / \\ # ? % : in --wandb-project. Its owner is --wandb-entity."
            )

    def logs_weight_norm_at(self, iteration: int) -> bool:
        charts = self.tensorboard_dir or self.wandb_project
        charted = bool(charts) and iteration % self.tensorboard_log_interval == 0
        return self.log_params_norm and (charted or iteration % self.log_interval == 0)

    def require_libraries(self) -> None:
        """It is no part of `check`, since a run may be planned on a machine without them."""
        # The library's own folder of logs, in the current one, passes for a package without a file.
        if self.wandb_project and not getattr(importlib.util.find_spec("wandb"), "origin", None):
            raise UserError("--wandb-project needs the wandb library. Run `pip install wandb`.")

    def unused_flags(self) -> list[str]:
        names = [name for name, _ in self.flags()]
        if self.wandb_project:  # TensorBoard's flags choose its charts too.
            idle = [] if self.tensorboard_dir else ["log_batch_size_to_tensorboard"]
        else:
            idle = [name for name in names if "tensorboard" in name and not self.tensorboard_dir]
            idle += [name for name in names if name.startswith("wandb")]
        return self.set_flags(*idle)
