"""The life of a rank that runs a trained model, and reads no corpus."""

import contextlib
import sys
from collections.abc import Callable
from typing import TextIO

from megatron.config.errors import UserError
from megatron.config.flags.command_line import Request
from megatron.config.inference import SamplingConfig
from megatron.config.training import TrainConfig
from megatron.data.chat import chat_format
from megatron.data.corpus import Corpus, Targets
from megatron.data.tokenizer import Tokenizer
from megatron.engine.engine import Engine
from megatron.inference.defaults import lacking
from megatron.inference.generation import Generator
from megatron.inference.text import Writer
from megatron.parallel.world import World
from megatron.pretrained.hf.family import SCORE
from megatron.pretrained.hf.generation_config import stop_tokens
from megatron.pretrained.hf.source import HuggingFaceModel
from megatron.training.job import Job, Recipe
from megatron.training.rank import run_rank


class _NoData(Recipe):
    has_fixed_shape = False

    def __init__(self, decodes: bool) -> None:
        self.decodes = decodes

    def document_masks(self, config: TrainConfig) -> tuple[bool, ...]:
        return (self.decodes,)  # A prompt's padding is a document.

    def check_data(self, config: TrainConfig, tokenizer: Tokenizer, targets: Targets) -> None:
        pass

    def open_data(self, job: Job, targets: Targets) -> Corpus:
        return Corpus({"train": {}, "valid": {}, "test": {}}, [])


def run_model(
    request: Request, use: Callable[[Job, Engine, TextIO], None], decodes: bool = True
) -> None:
    """`use` is given standard output. All else goes to standard error."""

    def work(job: Job, world: World) -> None:
        source = job.resume.pretrained
        assert source
        if SCORE in source.shapes:
            raise UserError(
                f"{source.name} is a reward model: it scores a text, and predicts no tokens. Give "
                "it to `megatron ppo` as --reward-checkpoint, and load a language model here."
            )
        if odd := set(job.layout.shapes) ^ set(source.shapes):
            raise UserError(
                f"{source.name} is no plain language model: it differs in {min(odd)}. "
                "Use another checkpoint."
            )
        engine = Engine(job, world)
        use(job, engine, out)
        engine.state.finish_param_sync()

    out = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        run_rank(request, work, recipe=_NoData(decodes))


def writer(
    job: Job, engine: Engine, sampling: SamplingConfig, batch_size: int, chats: bool = False
) -> Writer:
    model, tokenizer = job.config.model, job.tokenizer
    longest = model.max_position_embeddings if model.positions == "absolute" else None
    # Our checkpoint stops where its export will, and a Hugging Face model where its own files say.
    is_ours = not isinstance(job.resume.pretrained, HuggingFaceModel)
    ends = set(stop_tokens(tokenizer, ends_turns=is_ours))
    ends |= chat_format(tokenizer).stop_tokens if chats else set()
    if (idle := lacking(tokenizer.generation)) and engine.world.rank == 0:
        print(f"These have no effect here, of generation_config.json: {' '.join(idle)}")
    generator = Generator(engine, sampling, job.config.run.seed, ends)
    return Writer(generator, tokenizer, longest, batch_size)
