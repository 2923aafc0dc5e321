"""What the steps of post-training have in common."""

import dataclasses
from typing import ClassVar, Generic, TypeVar, cast

from megatron.config.errors import UserError
from megatron.config.job import Request
from megatron.config.model import ModelConfig
from megatron.config.posttrain import PostTrainConfig, RlConfig
from megatron.config.training import TrainConfig
from megatron.data.corpus import Corpus, Targets
from megatron.data.tokenizer import Tokenizer
from megatron.engine.spec import EngineSpec, require_gpt_head
from megatron.model.batch import MicroBatch
from megatron.model.context import LayerContext
from megatron.model.sketch import declarations
from megatron.model.spec import Customize, PipeModel
from megatron.pipeline.layout import PipelineLayout
from megatron.posttrain.corpus import Records
from megatron.posttrain.heads import METRICS, Annotated
from megatron.posttrain.lora import with_adapters
from megatron.posttrain.rows import RowReader
from megatron.pretrained.inheritance import open_pretrained
from megatron.pretrained.reader import Pretrained, require_own_layers
from megatron.training.algorithm import Recipe
from megatron.training.job import Outline, TrainingJob, run_job
from megatron.training.loop import train
from megatron.training.resume import ResumePoint

C = TypeVar("C", bound=PostTrainConfig)


class Step(Recipe, Generic[C]):
    """The recipe of one step: its records, its head, and any models beside the trained one."""

    reader: ClassVar[type[RowReader]] = RowReader
    loss_name = "loss"
    #: The names that a user's layers cannot have for theirs.
    metrics: ClassVar[set[str]] = set(METRICS)

    def network(self, config: C, gpt: PipeModel) -> PipeModel:
        raise NotImplementedError

    def records(self, config: C, tokenizer: Tokenizer) -> Records:
        raise NotImplementedError

    def companions(
        self, job: Outline, gpt: PipeModel, customize: Customize | None
    ) -> list[EngineSpec]:
        return []

    def model(self, config: TrainConfig, gpt: PipeModel, own_layers: list[str]) -> PipeModel:
        require_gpt_head(gpt, own_layers)
        own, context = cast(C, config), LayerContext(config.model)
        if own_layers:
            declarations(gpt, context)
        if taken := context.metrics.rows.keys() & self.metrics:
            raise UserError(f"post-training has a metric named {min(taken)} itself. Rename yours.")
        return with_adapters(self.network(own, gpt), own.model, own.lora, own.learning_rate.lr)

    def engines(
        self, job: TrainingJob, gpt: PipeModel, customize: Customize | None
    ) -> tuple[EngineSpec, ...]:
        specs = *job.engines, *self.companions(job, gpt, customize)
        return tuple(dataclasses.replace(spec, trial_batch=_trial_batch) for spec in specs)

    def check_data(self, config: TrainConfig, tokenizer: Tokenizer, targets: Targets) -> None:
        self.records(cast(C, config), tokenizer).check_paths()

    def open_data(
        self, config: TrainConfig, tokenizer: Tokenizer, resume: ResumePoint, targets: Targets
    ) -> Corpus:
        return self.records(cast(C, config), tokenizer).corpus(targets, resume)

    def run_rank(self, request: Request[TrainConfig]) -> None:
        run_job(request, train, recipe=self)


def reference(job: Outline, gpt: PipeModel) -> EngineSpec:
    """The model as the run found it, frozen."""
    source = open_pretrained(str(job.config.pretrained), job.config.tokenizer, job.opened)
    require_own_layers(source.checkpoint, job.own_layers)
    spec = companion(job, "reference", source, job.config.model, gpt, trains=False)
    offloads = isinstance(job.config, RlConfig) and job.config.policy.offload_reference_model
    return dataclasses.replace(
        spec, config=dataclasses.replace(spec.config, offloads_weights=offloads)
    )


def companion(
    job: Outline,
    name: str,
    source: Pretrained,
    flags: ModelConfig,
    model: PipeModel,
    *,
    trains: bool,
) -> EngineSpec:
    """Another model on the same ranks, under the same layout, and without dropout."""
    longest = flags.learned_positions
    config = dataclasses.replace(
        job.config.engine,
        name=name,
        model=dataclasses.replace(
            flags, hidden_dropout=0, attention_dropout=0, max_position_embeddings=longest
        ),
        optimizer=job.config.engine.optimizer if trains else None,
        ema_decay=None,
        decodes=False,
    )
    return EngineSpec(config, PipelineLayout.of(model, config), job.tokenizer.vocab_size, source)


def _trial_batch(batch: MicroBatch) -> MicroBatch:
    ones = batch.loss_mask
    return Annotated.of(batch, reference=-ones, old=-ones, values=ones, advantages=ones)
