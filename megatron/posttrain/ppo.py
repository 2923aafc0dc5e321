"""PPO (Schulman et al., 2017) with four models on the same ranks. An iteration is one round."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from megatron.config.errors import UserError
from megatron.config.experts import EXPERT_TRAINING_FLAGS
from megatron.config.model import ModelConfig
from megatron.config.posttrain import PpoConfig
from megatron.data.tokenizer import Tokenizer
from megatron.engine.spec import EngineSpec, customized_gpt
from megatron.model.batch import MicroBatch
from megatron.model.spec import Customize, PipeModel
from megatron.optim.learning_rate import Rates
from megatron.optim.optimizer import StepStats
from megatron.parallel.world import World
from megatron.posttrain import heads, losses
from megatron.posttrain.corpus import RecordCorpus, Records
from megatron.posttrain.forms import Prompts
from megatron.posttrain.heads import ActorHead, Annotated, CriticHead, answer_tokens, with_head
from megatron.posttrain.lora import with_adapters
from megatron.posttrain.rollout import roll_out
from megatron.posttrain.rows import last_positions, micro_batch
from megatron.posttrain.step import Step, companion, reference
from megatron.pretrained.hf.family import SCORE
from megatron.pretrained.inheritance import open_pretrained
from megatron.pretrained.reader import require_own_layers
from megatron.training.algorithm import Algorithm, Timing
from megatron.training.job import TrainingJob

#: Starts the names of the critic's tensors in the actor's checkpoints.
_CRITIC = "critic"


class PpoAlgorithm(Algorithm):
    """PPO's round: the actor answers, the other models judge, and actor and critic learn."""

    def __init__(self, job: TrainingJob, world: World) -> None:
        super().__init__(job, world)
        self._config = cast(PpoConfig, job.config)
        self._policy = self._config.policy
        self.actor, self.critic, self.reference, self.scorer = self.engines
        if self._policy.offload_reference_model:
            self.reference.state.offload()

    def step(self, batches: Sequence[MicroBatch], rates: Rates, timing: Timing) -> StepStats:
        experience = self._experience(batches, timing)
        with timing("updates"):
            mixed = [(each, [*each, *self._text_for(each)]) for each in experience]
            done = [
                self._update(*each, rates) for _ in range(self._policy.ppo_epochs) for each in mixed
            ]
        if not (applied := [each for each in done if not each.overflowed]):
            return done[-1]
        loss = statistics.fmean(each.loss for each in applied)
        norm = statistics.fmean(each.grad_norm for each in applied)
        return applied[-1]._replace(loss=loss, grad_norm=norm)

    def evaluate(self, global_batches: Iterable[Sequence[MicroBatch]]) -> float:
        """Answers the prompts. The loss is minus the mean score."""
        for batches in global_batches:
            self._experience(batches, lambda _: contextlib.nullcontext())
        self.actor.metrics.reduce(self.world.everyone)
        return -self.actor.metrics.means().get("reward", 0.0)

    def take_metrics(self) -> dict[str, float]:
        of_critic = self.critic.metrics.take_means()
        own = {name: of_critic[name] for name in ["critic_loss"] if name in of_critic}
        return super().take_metrics() | own

    def _record(self, **metrics: Tensor) -> None:
        """The TP ranks record the same values, which changes no mean."""
        for name, values in metrics.items():
            self.actor.metrics.record(name, values.sum(dtype=torch.float64), values.numel())

    def _experience(
        self, prompts: Sequence[MicroBatch], timing: Timing
    ) -> list[Sequence[MicroBatch]]:
        """The micro-batches of each update."""
        with timing("generation"):
            start = time.perf_counter()
            answered = roll_out(self.actor, prompts, self._config, self.job.tokenizer)
            self.actor.metrics.record("generation_seconds", time.perf_counter() - start, 1)
        with timing("scoring"), self.reference.state.onloaded():
            return [self._judged(batches) for batches in answered]

    def _judged(self, batches: Sequence[MicroBatch]) -> Sequence[MicroBatch]:
        """Adds the advantages. The old probabilities come from training's own forward pass."""
        readable = self._for_reward_model(batches)
        found = (
            self.actor.outputs(batches, heads.log_probabilities),
            self.reference.outputs(batches, heads.log_probabilities),
            self.critic.outputs(readable, heads.values),
            self.scorer.outputs(readable, heads.scores),
        )
        judged = []
        for batch, old, of_reference, values, scores in zip(batches, *found, strict=False):
            mask, kl = batch.loss_mask, old - of_reference
            self._record(reward=scores, kl=kl.sum(1), answer_length=mask.sum(1))
            tokens = (last_positions(batch) + 1) * self._policy.generation_batches
            self._record(tokens_per_sample=tokens)
            rewards = losses.shaped_rewards(kl, scores, mask, self._policy)
            advantages = losses.advantages(rewards, values, mask, self._policy)
            judged.append(Annotated.of(batch, old=old, values=values, advantages=advantages))
        return judged or batches

    def _for_reward_model(self, batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        """The actor may draw spare ids beyond the tokenizer's, and beyond the reward model's."""
        rows, eod = self.scorer.spec.config.model.vocab_rows(0), self.job.tokenizer.eod
        return [
            dataclasses.replace(b, tokens=b.tokens.masked_fill(b.tokens >= rows, eod))
            for b in batches
        ]

    def _text_for(self, answers: Sequence[MicroBatch]) -> list[MicroBatch]:
        """As many rows of the pretraining mix, weighted so that their mean loss is added."""
        if (stream := cast(RecordCorpus, self.job.corpus).text) is None:
            return []
        rows, texts = np.arange(self._config.batch.micro_batch_size), []
        counts = torch.zeros(2, device=self.world.device)
        for batch in answers:
            codes = torch.from_numpy(stream.read(batch.first_sample + rows))
            texts.append(micro_batch(codes, 0, self.world.device, is_packed=True))
            counts += torch.stack([batch.loss_mask.sum(), texts[-1].loss_mask.sum()])
        of_answers, of_texts = self.world.everyone.all_reduce(counts)
        weight = self._policy.unsup_coef * of_answers / of_texts
        return [Annotated.of(text, weight=weight) for text in texts]

    def _update(
        self, answers: Sequence[MicroBatch], with_text: Sequence[MicroBatch], rates: Rates
    ) -> StepStats:
        """Updates both models. If either overflows both skip, so they share a count and a scale."""
        actor = self.actor.compute_gradients(with_text)
        critic = self.critic.compute_gradients(self._for_reward_model(answers))
        if actor.overflowed or critic.overflowed:
            actor = critic = actor._replace(grad_norm=math.inf)
        peak, critic_peak = self._config.learning_rate.lr, self._policy.critic_lr
        self.actor.update(actor, *rates)
        factor = 1 if critic_peak is None else critic_peak / (peak or 1)
        lr, decoupled_lr = rates
        self.critic.update(critic, lr * factor, decoupled_lr and decoupled_lr * factor)
        return actor


@dataclasses.dataclass(frozen=True)
class Ppo(Step[PpoConfig]):
    """PPO's recipe, with the critic, the reference and the scorer beside the actor."""

    algorithm = PpoAlgorithm
    #: For a check ahead of time, when the model that the reward model will start from stands in.
    is_preflight: bool = False

    def network(self, config: PpoConfig, gpt: PipeModel) -> PipeModel:
        return with_head(
            gpt, partial(ActorHead, config.policy), tokenwise=False, denominator=answer_tokens
        )

    def records(self, config: PpoConfig, tokenizer: Tokenizer) -> Records:
        longest, _ = config.policy.lengths(config.batch.seq_length)
        width, texts = config.policy.generation_batches, config.policy.unsup_data_path
        return Records(config, tokenizer, Prompts(longest), width, texts=texts)

    def companions(
        self, job: TrainingJob, gpt: PipeModel, customize: Customize | None
    ) -> list[EngineSpec]:
        config = cast(PpoConfig, job.config)
        # In a preflight check, the base model stands for the reward model that will be made of it.
        flags = config.tokenizer if self.is_preflight else None
        source = open_pretrained(config.policy.reward_checkpoint, flags, job.opened)
        if SCORE not in source.shapes and not self.is_preflight:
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
        body, own = customized_gpt(model, 0, customize if has_own else None)
        require_own_layers(source.checkpoint, own)
        network = with_head(
            body, partial(CriticHead, config.policy), tokenwise=False, denominator=answer_tokens
        )
        rate = config.policy.critic_lr or config.learning_rate.lr
        try:
            adapted = with_adapters(network, model, config.lora, rate)
            critic = companion(job, source, model, adapted, trains=True)
            scorer = companion(job, source, model, network, trains=False)
        except UserError as error:
            raise UserError(f"for the reward model {source.name}, {error}") from None
        if job.resume.checkpoint and job.resume.checkpoint.shapes(_CRITIC):
            job.resume.checkpoint.check_fits(critic.layout.shapes, _CRITIC)
            critic = job.resume.loading(critic)
        return [dataclasses.replace(critic, prefix=_CRITIC), reference(job, gpt), scorer]


def _balanced_like(actor: ModelConfig, critic: ModelConfig) -> ModelConfig:
    """The critic with the actor's balancing, since that of the reward model's run is over."""
    flags = {
        name: getattr(actor if actor.experts else ModelConfig, name)
        for name in EXPERT_TRAINING_FLAGS
    }
    if not (actor.experts and actor.moe_router_enable_expert_bias):
        flags["moe_router_bias_update_rate"] = 0
    return dataclasses.replace(critic, **flags)
