"""Greedy generation beside transformers' `generate`, interleaved."""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from benchmarks.turns import peer_tuning, report_rates, started, take_turns


class Task(NamedTuple):
    model: str
    device: str
    rows: int
    prompt_length: int
    new_tokens: int

    @property
    def prompts(self) -> list[list[int]]:
        columns = range(self.prompt_length)
        return [[1000 + 37 * row + column for column in columns] for row in range(self.rows)]


def serve(generate: Callable[[], list[list[int]]], driver: Connection) -> None:
    while driver.recv():
        start = time.perf_counter()
        driver.send((generate(), time.perf_counter() - start))


def ours(task: Task, driver: Connection) -> None:
    from megatron.config.flags.model_commands import read_model_request
    from megatron.config.inference import GenerateConfig
    from megatron.inference.generation import Generator, Prompt
    from megatron.inference.job import run_model
    from megatron.pretrained.inheritance import inherit

    flags = ["--load", task.model, "--greedy", "--log-level", "error", "--device", task.device]
    flags += ["--bf16"] * (task.device == "cuda")
    request, config = read_model_request("generate", GenerateConfig, flags, {}, inherit)
    prompts = [Prompt(ids, 0, task.new_tokens) for ids in task.prompts]

    def use(job, engine, out) -> None:
        generator = Generator(engine, config.sampling, seed=1, end_tokens=())
        serve(lambda: [each.ids for each in generator.complete(prompts)], driver)

    run_model(request, use)


def theirs(task: Task, driver: Connection, **options: object) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(task.model).to(task.device).eval()
    ids = torch.tensor(task.prompts, device=task.device)
    options |= {"max_new_tokens": task.new_tokens, "eos_token_id": None, "pad_token_id": 0}

    @torch.inference_mode()
    def generate() -> list[list[int]]:
        rows = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
        return rows[:, task.prompt_length :].tolist()

    serve(generate, driver)


def write_random_llama(folder: str) -> None:
    """Llama 3.2 1B in bf16. A GPU's node may have no network, and the values change no time."""
    import torch
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    if not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU. Leave out --gpu to time the CPU.")
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(n): n for n in range(config.vocab_size)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="a Llama of 1B, and not GPT-2 on CPUs")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if options.gpu:
            write_random_llama(folder)
            task = Task(folder, "cuda", rows=16, prompt_length=256, new_tokens=256)
            # With a static cache, transformers compiles the step and replays it as a CUDA graph.
            compiled = partial(theirs, task, cache_implementation="static")
            peers = {"transformers, compiled": started(compiled)}
        else:
            task = Task("openai-community/gpt2", "cpu", rows=8, prompt_length=32, new_tokens=64)
            peers = {
                "transformers": started(partial(theirs, task), tuning=peer_tuning(Path(folder))),
                "transformers, untuned": started(partial(theirs, task)),
            }
        contenders = {"megatron3d": started(partial(ours, task)), **peers}
        lines = {name: stack.enter_context(each) for name, each in contenders.items()}
        turns = take_turns(lines, options.rounds)
    tokens = task.rows * task.new_tokens
    rates = {name: [tokens / taken for [(_, taken)] in each] for name, each in turns.items()}
    report_rates("Greedy generation", rates)
    if not options.gpu:  # A random model's logits are too close for 16 bits to agree on the best.
        texts = {str(ids) for each in turns.values() for [(ids, _)] in each}
        print("All gave the same tokens." if len(texts) == 1 else "Their tokens differ.")


if __name__ == "__main__":
    main()
