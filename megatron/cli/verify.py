"""`megatron verify`"""

import os
from collections.abc import Sequence
from functools import partial

from megatron.config.commands import VerifyConfig
from megatron.config.flags.command_line import read_request_with
from megatron.config.job import Request
from megatron.config.training import TrainConfig
from megatron.launch.failures import reported_once_a_machine
from megatron.launch.local_ranks import launch
from megatron.pretrained.inheritance import inherit


def run(argv: Sequence[str]) -> None:
    with reported_once_a_machine(os.environ):
        request, config = read_request_with("verify", VerifyConfig, argv, os.environ, inherit)
    launch(request, partial(_verify, config=config))


def _verify(request: Request[TrainConfig], config: VerifyConfig) -> None:
    from megatron.training.auto_layout import run_laid_out
    from megatron.training.job import run_job
    from megatron.training.verify import comparable, verify

    work = partial(verify, steps=config.steps)
    run_laid_out(request, lambda laid_out: run_job(comparable(laid_out, config), work))
