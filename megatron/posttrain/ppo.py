"""PPO (Schulman et al., 2017) with four models on the same ranks. An iteration is one round."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import numpy as np
import torch

from megatron.config.errors import UserError
from megatron.config.posttrain import PpoConfig
from megatron.config.training import TrainConfig
from megatron.data.tokenizer import Tokenizer
from megatron.engine.engine import Engine, Timing
from megatron.model.batch import MicroBatch
from megatron.model.spec import PipeModel
from megatron.optim.optimizer import StepStats
from megatron.parallel.weight import Shard
from megatron.parallel.world import World
from megatron.posttrain import heads, losses
from megatron.posttrain.corpus import RecordCorpus, Records
from megatron.posttrain.forms import Prompts
from megatron.posttrain.heads import ActorHead, Annotated, CriticHead, answer_tokens, with_head
from megatron.posttrain.lora import with_adapters
from megatron.posttrain.rollout import roll_out
from megatron.posttrain.rows import last_positions, micro_batch
from megatron.posttrain.step import Step, TallyingEngine, companion, reference_job
from megatron.posttrain.tally import Tally, means
from megatron.pretrained.hf.family import SCORE
from megatron.pretrained.inheritance import open_pretrained
from megatron.training.job import Job

#: Starts the names of the critic's tensors in the actor's checkpoints.
_CRITIC = "critic"


class PpoEngine(TallyingEngine):
    """It is the actor's engine, and has those of the critic, the reference and the scorer."""

    def __init__(self, job: Job, world: World) -> None:
        super().__init__(job, world)
        self._config = cast(PpoConfig, job.config)
        self._policy = self._config.policy
        critic, reference, scorer = job.recipe.companions(job)
        self.critic = TallyingEngine(critic, world, _CRITIC)
        self.scorer, self.reference = Engine(scorer, world), Engine(reference, world)
        if self._policy.offload_reference_model:
            self.reference.state.offload()
        self._tally = Tally()

    def train_on(self, batches: Sequence[MicroBatch], lr: float, timing: Timing) -> StepStats:
        experience = self._experience(batches, timing)
        with timing("updates"):
            mixed = [(each, [*each, *self._text_for(each)]) for each in experience]
            done = [
                self._update(*each, lr) for _ in range(self._policy.ppo_epochs) for each in mixed
            ]
        if not (applied := [each for each in done if not each.overflowed]):
            return done[-1]
        loss = statistics.fmean(each.loss for each in applied)
        norm = statistics.fmean(each.grad_norm for each in applied)
        return applied[-1]._replace(loss=loss, grad_norm=norm)

    def evaluate(self, global_batches: Iterable[Sequence[MicroBatch]]) -> float:
        """The loss is minus the mean score."""
        for batches in global_batches:
            self._experience(batches, lambda _: contextlib.nullcontext())
        return -means([self._tally], self.world).get("reward", 0.0)

    def tallies(self) -> list[Tally]:
        return [self._tally, *super().tallies(), *self.critic.tallies()]

    def saved_shards(self) -> Iterator[tuple[str, Shard]]:
        yield from super().saved_shards()
        yield from self.critic.saved_shards()

    def finish_param_sync(self) -> None:
        super().finish_param_sync()
        for engine in self.critic, self.reference, self.scorer:
            engine.finish_param_sync()

    def _experience(
        self, prompts: Sequence[MicroBatch], timing: Timing
    ) -> list[Sequence[MicroBatch]]:
        """The micro-batches of each update."""
        with timing("generation"):
            start = time.perf_counter()
            answered = roll_out(self, prompts, self._config, self.job.tokenizer)
            self._tally.add(generation_seconds=torch.tensor(time.perf_counter() - start))
        with timing("scoring"), self.reference.state.onloaded():
            return [self._judged(batches) for batches in answered]

    def _judged(self, batches: Sequence[MicroBatch]) -> Sequence[MicroBatch]:
        """The old probabilities come from the pass that training makes, so the first ratio is 1."""
        readable = self._for_reward_model(batches)
        found = (
            self.outputs(batches, heads.log_probabilities),
            self.reference.outputs(batches, heads.log_probabilities),
            self.critic.outputs(readable, heads.values),
            self.scorer.outputs(readable, heads.scores),
        )
        judged = []
        for batch, old, reference, values, scores in zip(batches, *found, strict=False):
            mask, kl = batch.loss_mask, old - reference
            self._tally.add(reward=scores, kl=kl.sum(1), answer_length=mask.sum(1))
            tokens = (last_positions(batch) + 1) * self._policy.generation_batches
            self._tally.add(tokens_per_sample=tokens)
            rewards = losses.shaped_rewards(kl, scores, mask, self._policy)
            advantages = losses.advantages(rewards, values, mask, self._policy)
            judged.append(Annotated.of(batch, old=old, values=values, advantages=advantages))
        return judged or batches

    def _for_reward_model(self, batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        """The actor may draw spare ids beyond the tokenizer's, and beyond the reward model's."""
        rows, eod = self.scorer.job.config.model.vocab_rows(0), self.job.tokenizer.eod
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
        self, answers: Sequence[MicroBatch], with_text: Sequence[MicroBatch], lr: float
    ) -> StepStats:
        """If either model overflows both skip, so they share one count and one loss scale."""
        actor, critic = (
            self.compute_gradients(with_text),
            self.critic.compute_gradients(self._for_reward_model(answers)),
        )
        if actor.overflowed or critic.overflowed:
            actor = critic = actor._replace(grad_norm=math.inf)
        peak, critic_peak = self._config.learning_rate.lr, self._policy.critic_lr
        self.optimizer.step(actor, lr)
        self.critic.optimizer.step(
            critic, lr if critic_peak is None else lr and lr * critic_peak / (peak or 1)
        )
        return actor


@dataclasses.dataclass(frozen=True)
class Ppo(Step[PpoConfig]):
    engine = PpoEngine
    decodes = True
    #: For a check ahead of time, when the model that the reward model will start from stands in.
    is_preflight: bool = False

    def network(self, config: PpoConfig) -> PipeModel:
        return with_head(
            config.model, config.batch.seq_length, ActorHead, config.policy, answer_tokens
        )

    def records(self, config: PpoConfig, tokenizer: Tokenizer) -> Records:
        longest, _ = config.policy.lengths(config.batch.seq_length)
        width, texts = config.policy.generation_batches, config.policy.unsup_data_path
        return Records(config, tokenizer, Prompts(longest), width, texts=texts)

    def document_masks(self, config: TrainConfig) -> tuple[bool, ...]:
        return False, True  # Padded prompts and the pretraining mix have them.

    def companions(self, job: Job) -> list[Job]:
        """The critic, the reference and the scorer."""
        config = cast(PpoConfig, job.config)
        # In a rehearsal, the base model stands for the reward model that will be made of it.
        flags = config.tokenizer if self.is_preflight else None
        source = open_pretrained(config.policy.reward_checkpoint, flags)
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
        quiet = dataclasses.replace(source.model, hidden_dropout=0, attention_dropout=0)
        network = with_head(
            quiet, config.batch.seq_length, CriticHead, config.policy, answer_tokens
        )
        rate = config.policy.critic_lr or config.learning_rate.lr
        try:
            critic = companion(job, source, with_adapters(network, config.lora, rate), trains=True)
            scorer = companion(job, source, network, trains=False)
        except UserError as error:
            raise UserError(f"for the reward model {source.name}, {error}") from None
        if job.resume.checkpoint and job.resume.checkpoint.shapes(_CRITIC):
            job.resume.checkpoint.check_fits(critic.layout.shapes, _CRITIC)
            critic = dataclasses.replace(critic, resume=job.resume)
        return [critic, reference_job(job), scorer]
