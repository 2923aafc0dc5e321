"""A round of GRPO beside TRL's `GRPOTrainer`, on the same model, prompts and answers' lengths.

Each side samples its own tokens, but an answer ends at a length that a script has set.
"""

import argparse
import contextlib
import json
import os
import random
import tempfile
import time
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from benchmarks.posttraining import (
    LEARNING_RATE,
    answer_turns,
    common_flags,
    run_ours,
    train_in_turns,
)
from benchmarks.preprocess import python_source
from benchmarks.turns import peer_tuning, report_rates, started, take_turns

MODEL, PROMPTS, GROUP, PROMPT_LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 8, 32
ANSWERS = PROMPTS * GROUP
#: TRL's precisions: the weights' dtype, and whether autocast is on.
TRL_PRECISIONS = {
    "fp32": ("float32", False),
    "autocast": ("float32", True),
    "bf16 weights": ("bfloat16", False),
}


class Race(NamedTuple):
    """What both sides are given."""

    records: Path
    #: Of each answer in a round.
    lengths: list[int]
    micro_batch_size: int
    precision: str


def odd_ids(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [sum(each % 2 for each in ids) / len(ids) for ids in completion_ids]


def answer_lengths(longest: int, is_even: bool) -> list[int]:
    """Uneven ones are spread evenly up to the limit."""
    lengths = [longest if is_even else longest * n // ANSWERS for n in range(1, ANSWERS + 1)]
    return random.Random(0).sample(lengths, ANSWERS)


def write_prompts(path: Path) -> Path:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = (" ".join(text.split()[:PROMPT_LENGTH]) for text in python_source("stdlib")[:200])
    rows = (tokenizer.encode(text)[:PROMPT_LENGTH] for text in texts)
    prompts = (tokenizer.decode(ids) for ids in rows if len(ids) == PROMPT_LENGTH)
    path.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
    return path


def our_grpo(race: Race, driver: Connection) -> None:
    from megatron.config.posttrain import GrpoConfig
    from megatron.inference.generation import Prompt
    from megatron.posttrain import rollout

    rollout.Prompt = lambda ids, number, _: Prompt(ids, number, race.lengths[number % ANSWERS])
    rollout.stop_tokens = lambda _: []

    def use(trainer) -> None:
        iterations = trainer.iterations()

        def step() -> tuple[float, float]:
            start = time.perf_counter()
            return ANSWERS * next(iterations).metrics["answer_length"], time.perf_counter() - start

        answer_turns(step, driver)

    own = f"""
        --reward-function {__file__}:odd_ids --train-iters 100 --num-generations {GROUP}
        --global-batch-size {ANSWERS} --micro-batch-size {race.micro_batch_size}
        --max-prompt-seq-len {2 * PROMPT_LENGTH} --max-answer-seq-len {max(race.lengths)}
        {"--bf16" if race.precision == "bf16" else ""}
    """
    run_ours(GrpoConfig, [*common_flags(MODEL, race.records), *own.split()], use)


def trl_grpo(race: Race, driver: Connection) -> None:
    """With the settings that are fastest on a CPU: fused AdamW and no checkpointing."""
    for name in "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE":
        del os.environ[name]  # or it would set up DDP
    os.environ["TQDM_DISABLE"] = "1"
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    dtype, autocasts = TRL_PRECISIONS[race.precision]
    config = GRPOConfig(
        str(race.records.parent / "trl"),
        model_init_kwargs={"dtype": dtype},
        num_generations=GROUP,
        max_completion_length=max(race.lengths),
        per_device_train_batch_size=race.micro_batch_size,
        gradient_accumulation_steps=ANSWERS // race.micro_batch_size,
        learning_rate=LEARNING_RATE,
        optim="adamw_torch_fused",
        activation_checkpointing=False,
        bf16=autocasts,
        use_cpu=True,
        max_steps=100,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_list([json.loads(line) for line in race.records.read_text().splitlines()])
    counts = []

    def counting(completion_ids, **_):
        counts.append(sum(map(len, completion_ids)))
        assert counts[-1] == sum(race.lengths)
        return odd_ids(completion_ids)

    trainer = GRPOTrainer(MODEL, counting, config, data)
    generate, ends, lengths = (
        trainer.model.generate,
        trainer.eos_token_ids,
        torch.tensor(race.lengths),
    )

    def with_set_lengths(input_ids, **rest):
        def end_on_time(ids, logits):
            is_last = ids.shape[1] - input_ids.shape[1] + 1 == lengths
            logits[:, ends] = torch.where(is_last, 1e4, -1e4)[:, None]
            return logits

        return generate(input_ids=input_ids, logits_processor=[end_on_time], **rest)

    trainer.model.generate = with_set_lengths
    train_in_turns(trainer, lambda: sum(counts), driver)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.grpo", description=__doc__)
    parser.add_argument("--longest", type=int, default=128, help="tokens in the longest answer")
    parser.add_argument("--even", action="store_true", help="all answers are of that length")
    parser.add_argument("--micro-batch-size", type=int, default=ANSWERS)
    parser.add_argument("--trl-micro-batch-sizes", type=int, nargs="+", default=[4])
    parser.add_argument("--bf16", action="store_true", help="for a CPU with bf16 instructions")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        records, tuning = write_prompts(Path(folder, "prompts.jsonl")), peer_tuning(Path(folder))
        race = partial(Race, records, answer_lengths(options.longest, options.even))
        ours = race(options.micro_batch_size, "bf16" if options.bf16 else "fp32")
        contenders = {"megatron3d": started(partial(our_grpo, ours))}
        for precision in TRL_PRECISIONS if options.bf16 else ["fp32"]:
            for size in options.trl_micro_batch_sizes:
                trl = started(partial(trl_grpo, race(size, precision)), tuning=tuning)
                contenders[f"TRL, {precision}, micro-batch {size}"] = trl
        lines = {name: stack.enter_context(each) for name, each in contenders.items()}
        answers = take_turns(lines, options.rounds)
    report_rates("answers' tokens", {name: [*map(min, turns)] for name, turns in answers.items()})


if __name__ == "__main__":
    main()
