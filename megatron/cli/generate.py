"""`megatron generate`"""

import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, TextIO

from megatron.config.flags.model_commands import read_model_request
from megatron.config.inference import GenerateConfig, InferenceConfig
from megatron.config.job import Request
from megatron.launch.failures import reported_once_a_machine
from megatron.launch.local_ranks import launch
from megatron.pretrained.inheritance import inherit

if TYPE_CHECKING:
    from megatron.engine.engine import Engine
    from megatron.inference.job import InferenceJob


def run(argv: Sequence[str]) -> None:
    with reported_once_a_machine(os.environ):
        request, config = read_model_request("generate", GenerateConfig, argv, os.environ, inherit)
    from megatron.inference.console import read_prompts

    texts = read_prompts(config.prompts_file) if config.prompts_file else list(config.prompt)
    from_nothing = [""] if config.num_samples else None
    launch(request, partial(_generate, config=config, texts=texts or from_nothing))


def _generate(
    request: Request[InferenceConfig], config: GenerateConfig, texts: list[str] | None
) -> None:
    from megatron.inference.job import run_model

    run_model(request, partial(_converse, config, texts))


def _converse(
    typed: GenerateConfig,
    texts: list[str] | None,
    job: "InferenceJob",
    engine: "Engine",
    out: TextIO,
) -> None:
    from megatron.inference.console import Console
    from megatron.inference.defaults import generate_defaults

    config = generate_defaults(typed, job.tokenizer.generation)
    settings = config.sampling, config.micro_batch_size, config.chat
    Console(job.writer(engine, *settings), config, out).run(texts)
