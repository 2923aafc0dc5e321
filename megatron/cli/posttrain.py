"""What `megatron sft`, `reward`, `dpo`, `ppo` and `grpo` share."""

import os
from collections.abc import Sequence

from megatron.config.flags.posttrain_commands import posttrain_parser
from megatron.config.posttrain import PostTrainConfig
from megatron.launch.failures import reported_once_a_machine


def run_command(kind: type[PostTrainConfig], argv: Sequence[str]) -> None:
    with reported_once_a_machine(os.environ):
        given = posttrain_parser(kind).given(argv)
        from megatron.posttrain.entry import run_step
        from megatron.posttrain.settings import read_step

        request = read_step(kind, given, os.environ)
        request.config.logging.require_libraries()
    run_step(request)
