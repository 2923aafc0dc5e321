"""The job of a command that runs a trained model: `generate` and `evaluate`."""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TextIO

from megatron.config.errors import UserError
from megatron.config.inference import InferenceConfig, SamplingConfig
from megatron.config.job import Request
from megatron.data.chat import chat_format
from megatron.engine.engine import Engine
from megatron.engine.spec import EngineSpec, chosen_customize, customized_gpt, require_gpt_head
from megatron.inference.defaults import lacking
from megatron.inference.generation import Generator
from megatron.inference.text import Writer
from megatron.launch.agreement import Facts, fingerprinted, flag_facts
from megatron.launch.job import Job
from megatron.launch.rank import run_rank
from megatron.parallel.device import checked_hardware
from megatron.parallel.world import World
from megatron.pipeline.layout import PipelineLayout
from megatron.pretrained.fingerprint import model_fingerprint
from megatron.pretrained.hf.family import SCORE
from megatron.pretrained.hf.generation_config import stop_tokens
from megatron.pretrained.hf.source import HuggingFaceModel
from megatron.pretrained.inheritance import choose_tokenizer, open_pretrained
from megatron.pretrained.reader import Pretrained, require_own_layers


@dataclass(frozen=True, kw_only=True)
class InferenceJob(Job):
    """One frozen model, and no corpus."""

    config: InferenceConfig
    source: Pretrained

    def facts(self) -> Facts:
        config, batch = self.config, {"seq_length": self.config.batch.seq_length}
        flags = config.model.canonical() | dict(config.precision.flags()) | batch
        model = fingerprinted(self.source.name, model_fingerprint(self.source))
        return {"--load": model} | flag_facts(flags | {"seed": config.seed}) | super().facts()

    def writer(
        self, engine: Engine, sampling: SamplingConfig, most_rows: int, chats: bool = False
    ) -> Writer:
        tokenizer = self.tokenizer
        # Our checkpoint stops where its export will, and a Hugging Face model where its files say.
        ends = set(stop_tokens(tokenizer, ends_turns=not isinstance(self.source, HuggingFaceModel)))
        ends |= chat_format(tokenizer).stop_tokens if chats else set()
        if (idle := lacking(tokenizer.generation)) and engine.world.rank == 0:
            print(f"These have no effect here, of generation_config.json: {' '.join(idle)}")
        generator = Generator(engine, sampling, self.config.seed, ends, most_rows=most_rows)
        return Writer(generator, tokenizer, self.config.model.learned_positions)


def run_model(
    request: Request[InferenceConfig], use: Callable[[InferenceJob, Engine, TextIO], None]
) -> None:
    """Runs one rank. `use` is given standard output, and all else goes to standard error."""

    def work(job: InferenceJob, world: World) -> None:
        engine = Engine(job.engines[0], world)
        use(job, engine, out)
        engine.state.finish_param_sync()

    out = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        run_rank(request, lambda damage: prepare(request), work)


def prepare(request: Request[InferenceConfig]) -> InferenceJob:
    """Checks everything that a rank can check before it meets the others."""
    config = request.config
    hardware = checked_hardware(config, request.launch)
    tokenizer = choose_tokenizer(config, request.opened)
    config.model.padded_vocab_size(tokenizer.vocab_size, request.topology.tp)
    source = open_pretrained(config.pretrained, config.tokenizer, request.opened)
    customize = chosen_customize(config.own_code)
    model, own = customized_gpt(config.model, tokenizer.vocab_size, customize)
    require_own_layers(source.checkpoint, own)
    require_gpt_head(model, own)
    layout = PipelineLayout.of(model, config.engine)
    if SCORE in source.shapes:
        raise UserError(
            f"{source.name} is a reward model: it scores a text, and predicts no tokens. Give "
            "it to `megatron ppo` as --reward-checkpoint, and load a language model here."
        )
    if odd := set(layout.shapes) ^ set(source.shapes):
        raise UserError(
            f"{source.name} is no plain language model, or not that of this --customize: it "
            f"differs in {min(odd)}. Use another checkpoint, or the function that trained it."
        )
    source.check_fits(layout.shapes)
    job = InferenceJob(
        config=config,
        launch=request.launch,
        topology=request.topology,
        hardware=hardware,
        tokenizer=tokenizer,
        engines=(EngineSpec(config.engine, layout, tokenizer.vocab_size, source),),
        own_layers=own,
        notices=(*hardware.notices, *request.notices, *source.notices_for(config.model)),
        source=source,
    )
    job.check_fits()
    return job
