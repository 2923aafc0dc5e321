"""`megatron evaluate`"""

import dataclasses
import importlib.util
import json
import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, TextIO

from megatron.config.errors import UserError
from megatron.config.evaluation import EvaluateConfig
from megatron.config.flags.model_commands import read_model_request
from megatron.config.inference import InferenceConfig, SamplingConfig
from megatron.config.job import Request
from megatron.launch.failures import reported_once_a_machine
from megatron.launch.local_ranks import launch
from megatron.pretrained.inheritance import inherit

if TYPE_CHECKING:
    from megatron.engine.engine import Engine
    from megatron.inference.job import InferenceJob
    from megatron.inference.zero_shot.task import Task


def run(argv: Sequence[str]) -> None:
    with reported_once_a_machine(os.environ):
        request, config = read_model_request("evaluate", EvaluateConfig, argv, os.environ, inherit)
        if config.tasks and importlib.util.find_spec("lm_eval") is None:
            raise UserError("--tasks needs lm-evaluation-harness. Run `pip install lm-eval`.")
        if config.slides and (config.stride or 0) > (length := request.config.batch.seq_length):
            raise UserError(
                f"--stride (--overlapping-eval) {config.stride} would skip tokens. Use at most "
                f"{length}."
            )
        if task := _read_task(config) if config.task else None:
            request = dataclasses.replace(request, notices=request.notices + task.notices)
    launch(request, partial(_evaluate, config=config, task=task))


def _read_task(config: EvaluateConfig) -> "Task":
    from megatron.inference.zero_shot.lambada import Lambada
    from megatron.inference.zero_shot.wikitext import WikiText

    return Lambada.read(config) if config.task == "LAMBADA" else WikiText.read(config)


def _evaluate(
    request: Request[InferenceConfig], config: EvaluateConfig, task: "Task | None"
) -> None:
    from megatron.inference.job import run_model

    run_model(request, partial(_report, config, task))


def _report(
    config: EvaluateConfig, task: "Task | None", job: "InferenceJob", engine: "Engine", out: TextIO
) -> None:
    from megatron.inference.perplexity import measure, read_ids
    from megatron.inference.scoring import Scorer

    scorer, length = Scorer(engine, config.micro_batch_size), job.config.batch.seq_length
    if task:
        result = task.run(scorer, job.tokenizer, length)
        results, text = result.figures, result.text()
    elif config.tasks:
        from megatron.inference.defaults import sampling_defaults
        from megatron.inference.harness import HarnessModel, run_tasks

        sampling = sampling_defaults(SamplingConfig(greedy=True), job.tokenizer.generation)
        greedy = job.writer(engine, sampling, config.micro_batch_size)
        length = config.seq_length or job.config.model.max_position_embeddings or length
        results, text = run_tasks(HarnessModel(scorer, greedy, length, config.chat), config)
    else:
        ids, stride = read_ids(config, job.tokenizer), config.stride or max(1, length // 2)
        results = measure(scorer, ids, length, stride, job.config.model.vocab_rows(0))
        text = "loss {loss:.6f} | perplexity {perplexity:.4f} | {tokens:,} tokens".format(**results)
        text += f" | window {length:,}, stride {stride:,}"
    if engine.world.is_last:
        print(json.dumps(results, default=float) if config.json else text, file=out, flush=True)
