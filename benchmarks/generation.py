"""Greedy generation with GPT-2 124M at batch 8, beside transformers' `generate`, interleaved."""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from unittest import mock

from benchmarks.training.race import peer_tuning

NAME, BATCH, PROMPT, NEW = "openai-community/gpt2", 8, 32, 64
PROMPTS = [[1000 + 37 * row + column for column in range(PROMPT)] for row in range(BATCH)]


def serve(generate: Callable[[], list[list[int]]], driver: Connection) -> None:
    while driver.recv():
        start = time.perf_counter()
        driver.send((generate(), time.perf_counter() - start))


def ours(driver: Connection) -> None:
    from megatron.config.inference import GenerateConfig
    from megatron.config.model_commands import read_model_request
    from megatron.hf.inheritance import inherit
    from megatron.inference.generation import Generator, Prompt
    from megatron.training.running import run_model

    flags = ["--load", NAME, "--greedy", "--log-level", "error", "--device", "cpu"]
    request, config = read_model_request("generate", GenerateConfig, flags, {}, inherit)
    prompts = [Prompt(ids, 0, NEW) for ids in PROMPTS]

    def use(job, engine, out) -> None:
        generator = Generator(engine, config.sampling, seed=1, end_tokens=())
        serve(lambda: [each.ids for each in generator.complete(prompts)], driver)

    run_model(request, use)


def theirs(driver: Connection) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model, ids = AutoModelForCausalLM.from_pretrained(NAME).eval(), torch.tensor(PROMPTS)
    options = {"do_sample": False, "max_new_tokens": NEW, "eos_token_id": None, "pad_token_id": 0}

    @torch.inference_mode()
    def generate() -> list[list[int]]:
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[
            :, PROMPT:
        ].tolist()

    serve(generate, driver)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, context, lines = parser.parse_args().rounds, multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as folder:
        tuned = {name: str(value) for name, value in peer_tuning(Path(folder)).items()}
        entries = ("megatron3d", ours, {}), ("transformers", theirs, tuned), ("untuned", theirs, {})
        for name, contender, environment in entries:
            lines[name], end = context.Pipe()
            with end, mock.patch.dict(os.environ, environment):
                context.Process(target=contender, args=(end,), daemon=True).start()
        seconds, tokens = {name: [] for name in lines}, {}
        for _ in range(rounds + 1):
            for name, line in lines.items():
                line.send(True)
                tokens[name], taken = line.recv()
                seconds[name].append(taken)
    for line in lines.values():
        line.send(False)
    for process in multiprocessing.active_children():
        process.join()
    for name, (_, *taken) in seconds.items():
        ratios = [a / b for a, b in zip(taken, seconds["megatron3d"][1:], strict=True)]
        print(
            f"{name:14}{BATCH * NEW / median(taken):7.0f} tokens/s  ours / this "
            f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})  "
            f"same tokens: {tokens[name] == tokens['megatron3d']}"
        )


if __name__ == "__main__":
    main()
