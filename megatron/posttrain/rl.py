"""What PPO and GRPO share. In each round the actor answers, is judged, and learns from that."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor

from megatron.config.errors import UserError
from megatron.config.experts import EXPERT_TRAINING_FLAGS
from megatron.config.model import ModelConfig
from megatron.config.own_code import check_reference
from megatron.config.posttrain import RlConfig
from megatron.config.training import TrainConfig
from megatron.data.corpus import Targets
from megatron.data.tokenizer import Tokenizer
from megatron.engine.engine import Engine
from megatron.engine.spec import EngineSpec, customized_gpt
from megatron.model.batch import MicroBatch
from megatron.model.spec import Customize, PipeModel
from megatron.optim.learning_rate import Rates
from megatron.optim.optimizer import StepStats
from megatron.parallel.world import World
from megatron.posttrain import heads
from megatron.posttrain.corpus import Records
from megatron.posttrain.forms import Prompts, Questions
from megatron.posttrain.questions import PromptReader
from megatron.posttrain.rewards import Judge, Rewards
from megatron.posttrain.rollout import Round, roll_out
from megatron.posttrain.step import Step, companion
from megatron.pretrained.hf.family import SCORE
from megatron.pretrained.inheritance import open_pretrained
from megatron.pretrained.reader import Pretrained, require_own_layers
from megatron.training.algorithm import Algorithm, Timing
from megatron.training.job import Outline, TrainingJob
from megatron.training.log_files import refuse_other_contents

C = TypeVar("C", bound=RlConfig)


class RlAlgorithm(Algorithm):
    """A round of rollouts and updates. The actor is the first engine, and any scorer the last."""

    def __init__(self, job: TrainingJob, world: World) -> None:
        # A mistake in a reward function's file shows before any model is loaded.
        self.judge = Judge(job, world)
        super().__init__(job, world)
        self._rl_config, self.actor = cast(RlConfig, job.config), self.engine
        self.scorer = self.engines[-1] if self._rl_config.rewards.reward_checkpoint else None
        self._iterations = job.resume.counters.iteration

    def step(self, batches: Sequence[MicroBatch], rates: Rates, timing: Timing) -> StepStats:
        answered, rewards = self._judged(batches, timing, is_training=True)
        with timing("scoring"):
            experience = self._experience(answered, rewards)
        with timing("updates"):
            passes = range(self._rl_config.policy.passes)
            done = [self._update(each, rates) for _ in passes for each in experience]
        self._iterations += 1
        if not (applied := [each for each in done if not each.overflowed]):
            return done[-1]
        loss = statistics.fmean(each.loss for each in applied)
        norm = statistics.fmean(each.grad_norm for each in applied)
        return applied[-1]._replace(loss=loss, grad_norm=norm)

    def evaluate(self, global_batches: Iterable[Sequence[MicroBatch]]) -> float:
        """Answers each prompt once. The loss is minus the mean reward."""
        for batches in global_batches:
            self._measure(*self._judged(batches, lambda _: contextlib.nullcontext(), False))
        self.actor.metrics.reduce(self.world.everyone)
        return -self.judge.means().get("reward", 0.0)

    def take_metrics(self) -> dict[str, float]:
        return self.judge.take_means() | super().take_metrics()

    def _experience(self, answered: Round, rewards: Rewards) -> list[Sequence[MicroBatch]]:
        """The micro-batches of each update, with all that its loss reads."""
        raise NotImplementedError

    def _update(self, batches: Sequence[MicroBatch], rates: Rates) -> StepStats:
        raise NotImplementedError

    def _measure(self, answered: Round, rewards: Rewards) -> None:
        """Records the algorithm's own metrics of held-out answers, if it has any."""

    def _record(self, **metrics: Tensor) -> None:
        """The TP ranks record the same values, which changes no mean."""
        for name, values in metrics.items():
            self.actor.metrics.record(name, values.sum(dtype=torch.float64), values.numel())

    def _judged(
        self, prompts: Sequence[MicroBatch], timing: Timing, is_training: bool
    ) -> tuple[Round, Rewards]:
        with timing("generation"):
            start = time.perf_counter()
            answered = roll_out(self.actor, prompts, self._rl_config, self.job.tokenizer)
            self.actor.metrics.record("generation_seconds", time.perf_counter() - start, 1)
        rollouts = [each for batches in answered for batch in batches for each in batch.rollouts]
        totals = {
            "answer_length": sum(len(each.answer) for each in rollouts),
            "truncated": sum(not each.has_ended for each in rollouts),
            "tokens_per_sample": sum(each.length for each in rollouts) * len(answered),
        }
        for name, total in totals.items():
            self.actor.metrics.record(name, total, len(rollouts))
        with timing("rewards"):
            scores = dict(zip((r.number for r in rollouts), self._scores(answered), strict=False))
            return answered, self.judge(rollouts, scores, self._iterations, is_training)

    def _scores(self, answered: Round) -> list[float]:
        """The reward model's, on one rank of each replica."""
        found: list[Tensor] = []
        for batches in answered if self.scorer else ():
            assert self.scorer
            found += self.scorer.outputs(self._readable(batches, self.scorer), heads.scores)
        return torch.cat(found).tolist() if found and self.world.tp_group.rank == 0 else []

    def _readable(self, batches: Sequence[MicroBatch], engine: Engine) -> list[MicroBatch]:
        """The actor may draw spare ids beyond the tokenizer's, and beyond another model's."""
        rows, eod = engine.spec.config.model.vocab_rows(0), self.job.tokenizer.eod
        return [
            dataclasses.replace(b, tokens=b.tokens.masked_fill(b.tokens >= rows, eod))
            for b in batches
        ]


@dataclasses.dataclass(frozen=True)
class ScoringModel:
    """The model from which a scorer or a critic is made."""

    source: Pretrained
    flags: ModelConfig
    #: It still has the head of a language model.
    gpt: PipeModel

    def companion(self, job: Outline, network: PipeModel, *, trains: bool) -> EngineSpec:
        name = "critic" if trains else "scorer"
        try:
            return companion(job, name, self.source, self.flags, network, trains=trains)
        except UserError as error:
            raise UserError(f"for the reward model {self.source.name}, {error}") from None

    def scorer(self, job: Outline) -> EngineSpec:
        network = heads.with_head(self.gpt, heads.ScoreHead, tokenwise=False)
        return self.companion(job, network, trains=False)


@dataclasses.dataclass(frozen=True)
class RlStep(Step[C]):
    """The recipe of a step whose records are prompts, and whose answers earn rewards."""

    reader = PromptReader
    #: For a check ahead of time, when the model that the reward model will start from stands in.
    is_preflight: bool = False

    def check_data(self, config: TrainConfig, tokenizer: Tokenizer, targets: Targets) -> None:
        for reference in cast(RlConfig, config).rewards.reward_function:
            check_reference("--reward-function", reference)
        super().check_data(config, tokenizer, targets)

    def check_logs(self, config: TrainConfig) -> None:
        if path := cast(RlConfig, config).rewards.answers_file:
            refuse_other_contents(path, "--answers-file", "is_held_out")
        super().check_logs(config)

    def records(self, config: C, tokenizer: Tokenizer) -> Records:
        longest, _ = config.policy.lengths(config.batch.seq_length)
        form = Prompts(longest)
        if config.rewards.reads_records:
            form = Questions(longest, bool(config.rewards.reward_function))
        return Records(config, tokenizer, form, config.policy.generation_batches)

    def reward_model(self, job: Outline, customize: Customize | None) -> ScoringModel | None:
        config = cast(RlConfig, job.config)
        if (name := config.rewards.reward_checkpoint) is None:
            return None
        # In a preflight check, the base model stands for the reward model that will be made of it.
        source = open_pretrained(name, config.tokenizer if self.is_preflight else None, job.opened)
        if not self.is_preflight and SCORE not in source.shapes:
            raise UserError(f"{source.name} is no reward model. Train one with `megatron reward`.")
        theirs = source.tokenizer()
        if (
            theirs and not theirs.agrees_with(job.tokenizer.description())
        ) or source.model.vocab_rows(0) < job.tokenizer.vocab_size:
            raise UserError(
                f"the reward model {source.name} has another tokenizer than the actor, so its "
                "scores would be nonsense. Train it from a model with the actor's."
            )
        # A reward model that was trained without the user's layers is run without them.
        has_own = self.is_preflight or (source.checkpoint and source.checkpoint.own_layers)
        model = _balanced_like(config.model, source.model)
        gpt, own = customized_gpt(model, 0, customize if has_own else None)
        require_own_layers(source.checkpoint, own)
        return ScoringModel(source, model, gpt)


def _balanced_like(actor: ModelConfig, critic: ModelConfig) -> ModelConfig:
    """The critic with the actor's balancing, since that of the reward model's run is over."""
    flags = {
        name: getattr(actor if actor.experts else ModelConfig, name)
        for name in EXPERT_TRAINING_FLAGS
    }
    if not (actor.experts and actor.moe_router_enable_expert_bias):
        flags["moe_router_bias_update_rate"] = 0
    return dataclasses.replace(critic, **flags)
