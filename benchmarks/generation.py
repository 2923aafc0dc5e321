"""Greedy generation with GPT-2 124M at batch 8, beside transformers' `generate`, interleaved."""

import argparse
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.turns import peer_tuning, report_rates, started, take_turns

NAME, BATCH, PROMPT, NEW = "openai-community/gpt2", 8, 32, 64
PROMPTS = [[1000 + 37 * row + column for column in range(PROMPT)] for row in range(BATCH)]


def serve(generate: Callable[[], list[list[int]]], driver: Connection) -> None:
    while driver.recv():
        start = time.perf_counter()
        driver.send((generate(), time.perf_counter() - start))


def ours(driver: Connection) -> None:
    from megatron.config.flags.model_commands import read_model_request
    from megatron.config.inference import GenerateConfig
    from megatron.inference.generation import Generator, Prompt
    from megatron.inference.job import run_model
    from megatron.pretrained.inheritance import inherit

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
    rounds = parser.parse_args().rounds
    with (
        tempfile.TemporaryDirectory() as folder,
        started(ours) as megatron,
        started(theirs, tuning=peer_tuning(Path(folder))) as tuned,
        started(theirs) as untuned,
    ):
        lines = {"megatron3d": megatron, "transformers": tuned, "transformers, untuned": untuned}
        turns = take_turns(lines, rounds)
    rates = {name: [BATCH * NEW / taken for [(_, taken)] in each] for name, each in turns.items()}
    report_rates("Greedy generation", rates)
    texts = {str(tokens) for each in turns.values() for [(tokens, _)] in each}
    print("All gave the same tokens." if len(texts) == 1 else "Their tokens differ.")


if __name__ == "__main__":
    main()
