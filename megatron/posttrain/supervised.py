"""The three steps that learn from given answers: SFT, the reward model and DPO."""

from collections.abc import Iterable, Sequence

from megatron.config.posttrain import DpoConfig, RewardConfig, SftConfig
from megatron.data.tokenizer import Tokenizer
from megatron.engine.engine import Engine
from megatron.model.batch import MicroBatch
from megatron.model.spec import PipeModel
from megatron.optim.optimizer import StepStats
from megatron.parallel.world import World
from megatron.posttrain.corpus import Records
from megatron.posttrain.forms import Conversations, Pairs
from megatron.posttrain.heads import (
    Annotated,
    DpoHead,
    RewardHead,
    log_probabilities,
    pairs,
    with_answer_head,
    with_head,
)
from megatron.posttrain.rows import PackedRowReader
from megatron.posttrain.step import Step, TallyingEngine, reference_job
from megatron.training.job import Job


class Sft(Step[SftConfig]):
    engine, reader = Engine, PackedRowReader

    def network(self, config: SftConfig) -> PipeModel:
        return with_answer_head(config.model, config.batch.seq_length)

    def records(self, config: SftConfig, tokenizer: Tokenizer) -> Records:
        form = Conversations(config.batch.seq_length, config.supervision.train_on_prompts)
        return Records(config, tokenizer, form, unsplit=config.supervision.sft_only_data_path)


class Reward(Step[RewardConfig]):
    def network(self, config: RewardConfig) -> PipeModel:
        setting = config.ranking.reward_loss
        return with_head(config.model, config.batch.seq_length, RewardHead, setting, pairs)

    def records(self, config: RewardConfig, tokenizer: Tokenizer) -> Records:
        return Records(config, tokenizer, Pairs(config.batch.seq_length))


class DpoEngine(TallyingEngine):
    def __init__(self, job: Job, world: World) -> None:
        super().__init__(job, world)
        self._reference = Engine(reference_job(job), world)

    def compute_gradients(self, batches: Sequence[MicroBatch]) -> StepStats:
        return super().compute_gradients(self._annotated(batches))

    def evaluate(self, global_batches: Iterable[Sequence[MicroBatch]]) -> float:
        return super().evaluate(map(self._annotated, global_batches))

    def finish_param_sync(self) -> None:
        super().finish_param_sync()
        self._reference.finish_param_sync()

    def _annotated(self, batches: Sequence[MicroBatch]) -> Sequence[MicroBatch]:
        found = self._reference.outputs(batches, log_probabilities)
        return [
            Annotated.of(b, reference=each) for b, each in zip(batches, found, strict=False)
        ] or batches


class Dpo(Step[DpoConfig]):
    engine = DpoEngine

    def network(self, config: DpoConfig) -> PipeModel:
        return with_head(
            config.model, config.batch.seq_length, DpoHead, config.preference.dpo_beta, pairs
        )

    def records(self, config: DpoConfig, tokenizer: Tokenizer) -> Records:
        return Records(config, tokenizer, Pairs(config.batch.seq_length))

    def companions(self, job: Job) -> list[Job]:
        return [reference_job(job)]
