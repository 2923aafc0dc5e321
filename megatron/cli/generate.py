"""`megatron generate`"""

import os
from collections.abc import Sequence
from functools import partial

from megatron.config.command_line import Request
from megatron.config.inference import GenerateConfig
from megatron.config.launch import is_first_on_machine
from megatron.config.model_commands import read_model_request
from megatron.hf.inheritance import inherit
from megatron.training.failures import reported_by_first
from megatron.training.local_ranks import launch


def run(argv: Sequence[str]) -> None:
    with reported_by_first(not is_first_on_machine(os.environ)):
        request, config = read_model_request("generate", GenerateConfig, argv, os.environ, inherit)
    from megatron.inference.console import read_prompts

    texts = read_prompts(config.prompts_file) if config.prompts_file else list(config.prompt)
    from_nothing = [""] if config.num_samples else None
    launch(request, partial(_generate, config=config, texts=texts or from_nothing))


def _generate(request: Request, config: GenerateConfig, texts: list[str] | None) -> None:
    from megatron.inference.console import Console
    from megatron.training.running import run_model, writer

    settings = config.sampling, config.micro_batch_size, config.chat
    run_model(
        request,
        lambda job, engine, out: Console(writer(job, engine, *settings), config, out).run(texts),
    )
