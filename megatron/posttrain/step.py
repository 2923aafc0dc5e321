"""What the steps of post-training have in common."""

import dataclasses
from functools import partial
from typing import ClassVar, Generic, TypeVar, cast

from megatron.config.flags.command_line import Request
from megatron.config.posttrain import PostTrainConfig
from megatron.config.training import TrainConfig
from megatron.data.corpus import Corpus, Targets
from megatron.data.tokenizer import Tokenizer
from megatron.engine.engine import Engine
from megatron.model.batch import MicroBatch
from megatron.model.gpt import gpt
from megatron.model.spec import PipeModel
from megatron.pipeline.layout import PipelineLayout
from megatron.posttrain.corpus import Records
from megatron.posttrain.heads import Annotated
from megatron.posttrain.lora import with_adapters
from megatron.posttrain.rows import RowReader
from megatron.posttrain.tally import Tally, take_means
from megatron.pretrained.inheritance import open_pretrained
from megatron.pretrained.reader import Pretrained
from megatron.training.batch_schedule import BatchSchedule
from megatron.training.job import Job, Recipe
from megatron.training.loop import train
from megatron.training.rank import run_rank
from megatron.training.resume import ResumePoint

C = TypeVar("C", bound=PostTrainConfig)


class TallyingEngine(Engine):
    def take_metrics(self) -> dict[str, float]:
        return take_means(self.tallies(), self.world)

    def tallies(self) -> list[Tally]:
        found = (getattr(layer.module, "tally", None) for layer in self.layers)
        return [each for each in found if each is not None]


class Step(Recipe, Generic[C]):
    """A dataset and a head. An engine of its own may run other models beside it."""

    engine: ClassVar[type[Engine]] = TallyingEngine
    reader: ClassVar[type[RowReader]] = RowReader
    has_fixed_shape = False

    def document_masks(self, config: TrainConfig) -> tuple[bool, ...]:
        return (self.reader.is_packed,)

    def network(self, config: C) -> PipeModel:
        raise NotImplementedError

    def records(self, config: C, tokenizer: Tokenizer) -> Records:
        raise NotImplementedError

    def model(self, config: TrainConfig, tokenizer: Tokenizer) -> PipeModel:
        own = cast(C, config)
        return with_adapters(self.network(own), own.lora, own.learning_rate.lr)

    def check_data(self, config: TrainConfig, tokenizer: Tokenizer, targets: Targets) -> None:
        self.records(cast(C, config), tokenizer).check_paths()

    def open_data(self, job: Job, targets: Targets) -> Corpus:
        return self.records(cast(C, job.config), job.tokenizer).corpus(targets, job.resume)

    def replayed_data(
        self,
        config: TrainConfig,
        tokenizer: Tokenizer,
        resume: ResumePoint,
        batch_schedule: BatchSchedule,
    ) -> Corpus:
        records = self.records(cast(C, config), tokenizer)
        records.check_paths()
        return records.corpus(
            Targets(batch_schedule.consumed(batch_schedule.last_iteration), 0, 0), resume
        )

    def trial_batch(self, batch: MicroBatch) -> MicroBatch:
        ones = batch.loss_mask
        return Annotated.of(batch, reference=-ones, old=-ones, values=ones, advantages=ones)

    def run_rank(self, request: Request) -> None:
        run_rank(request, partial(train, engine=self.engine, reader=self.reader), recipe=self)


def reference_job(job: Job) -> Job:
    """The model as the run found it, frozen."""
    source = open_pretrained(str(job.config.checkpoint.pretrained_checkpoint), job.config.tokenizer)
    network = gpt(job.config.model, job.tokenizer.vocab_size, job.config.batch.seq_length)
    return companion(job, source, network, trains=False)


def companion(job: Job, source: Pretrained, model: PipeModel, *, trains: bool) -> Job:
    """The job of another model on the same ranks, under the same layout."""
    config, run = job.config, job.config.run
    longest = None if source.model.positions != "absolute" else source.model.max_position_embeddings
    config = dataclasses.replace(
        config,
        model=dataclasses.replace(
            source.model, hidden_dropout=0, attention_dropout=0, max_position_embeddings=longest
        ),
        run=run if trains else dataclasses.replace(run, eval_only=True, eval_iters=1),
    )
    layout = PipelineLayout.of(model, config.parallel, config.model.num_layers)
    return dataclasses.replace(
        job, config=config, layout=layout, resume=ResumePoint(pretrained=source)
    )
