"""`megatron verify`"""

import os
from collections.abc import Sequence
from functools import partial

from megatron.config.command_line import Request, read_request_with
from megatron.config.commands import VerifyConfig
from megatron.config.launch import is_first_on_machine
from megatron.hf.inheritance import inherit
from megatron.training.failures import reported_by_first
from megatron.training.local_ranks import launch


def run(argv: Sequence[str]) -> None:
    with reported_by_first(not is_first_on_machine(os.environ)):
        request, config = read_request_with("verify", VerifyConfig, argv, os.environ, inherit)
    launch(request, partial(_verify, config=config))


def _verify(request: Request, config: VerifyConfig) -> None:
    from megatron.training.rank import run_rank
    from megatron.training.verify import comparable, verify

    run_rank(comparable(request, config), partial(verify, steps=config.steps))
