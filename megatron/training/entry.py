"""Starts a run from flags. Until they are known to be good, torch is not imported."""

import os
import shlex
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from megatron.config.flags.command_line import read_request
from megatron.config.job import Request
from megatron.config.training import TrainConfig
from megatron.launch.failures import reported_once_a_machine
from megatron.launch.local_ranks import launch
from megatron.pretrained.inheritance import inherit

if TYPE_CHECKING:
    from megatron.model.spec import Customize


def pretrain(flags: str | Sequence[object], *, customize: "Customize | None" = None) -> None:
    """Do what `megatron pretrain FLAGS` does.

    `customize` is given the GPT that the flags describe, and returns the model to train.
    """
    argv = shlex.split(flags) if isinstance(flags, str) else list(map(str, flags))
    with reported_once_a_machine(os.environ):
        request = read_request(argv, os.environ, inherit)
        request.config.logging.require_libraries()
    launch(request, partial(_train, customize=customize))


def _train(request: Request[TrainConfig], customize: "Customize | None") -> None:
    from megatron.training.auto_layout import run_laid_out
    from megatron.training.job import run_job
    from megatron.training.loop import train

    run_laid_out(request, partial(run_job, work=train, customize=customize), customize)
