"""The flags of `megatron plot`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron.config.errors import UserError
from megatron.config.fields import Config, flag
from megatron.config.outputs import OVERWRITE, require_image

Axis = Literal["iteration", "samples", "tokens", "hours"]


@dataclass(frozen=True, kw_only=True)
class PlotConfig(Config):
    """Draw the curves of one or several runs, in the terminal or to an image."""

    runs: tuple[Path, ...] = flag(
        "Files that --metrics-file has written, or folders that hold some.",
        positional=True,
        metavar="RUNS",
    )
    metric: str = flag(
        "Key of the metrics file to draw, with its validation and test. Join several by commas.",
        "loss",
        metavar="KEY",
    )
    x_axis: Axis = flag("What to draw against. hours adds up the iterations' times.", "iteration")
    smoothing: int = flag("Draw the mean of this many latest iterations.", 1, at_least=1)
    from_iteration: int = flag("Leave out the iterations before this one.", 1, at_least=0)
    log_scale: bool = flag("Make the vertical axis logarithmic.", False)
    output: Path | None = flag("Draw to an image instead: .png, .svg or .pdf.", None)
    overwrite: bool = flag(OVERWRITE, False)

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(key.strip() for key in self.metric.split(",")))

    def check(self) -> None:
        require_image(self.output)
        if self.overwrite and not self.output:
            raise UserError("--overwrite belongs to --output. Add that, or drop it.")
