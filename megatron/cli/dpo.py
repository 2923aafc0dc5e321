"""`megatron dpo`"""

from collections.abc import Sequence

from megatron.cli.posttrain import run_command
from megatron.config.posttrain import DpoConfig


def run(argv: Sequence[str]) -> None:
    run_command(DpoConfig, argv)
