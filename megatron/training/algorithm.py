"""An algorithm holds engines, and gives the loop a step. A recipe says what it is built from."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, ClassVar

from megatron.config.errors import UserError
from megatron.config.training import TrainConfig
from megatron.data.corpus import Corpus, Targets, check_files, open_corpus
from megatron.data.tokenizer import Tokenizer
from megatron.engine.engine import Engine
from megatron.engine.spec import EngineSpec
from megatron.model.batch import MicroBatch
from megatron.model.spec import Customize, PipeModel
from megatron.optim.learning_rate import Rates
from megatron.optim.optimizer import StepStats
from megatron.parallel.world import World
from megatron.training.batches import BatchReader
from megatron.training.log_files import refuse_other_contents
from megatron.training.resume import ResumePoint

if TYPE_CHECKING:
    from megatron.training.job import TrainingJob

#: Times a named part of an iteration.
Timing = Callable[[str], AbstractContextManager[None]]


class StepAbandoned(UserError):
    """All ranks raise it together, before a step has changed anything. So the run can be saved."""


class Algorithm:
    """Minimises the loss of the main model's last layer, as pretraining and SFT do."""

    def __init__(self, job: "TrainingJob", world: World) -> None:
        self.job, self.world = job, world
        self.engines = [Engine(spec, world) for spec in job.engines]
        self.engine = self.engines[0]

    def step(self, batches: Sequence[MicroBatch], rates: Rates, timing: Timing) -> StepStats:
        """One iteration, on this rank's share of a global batch."""
        with timing("forward-backward"):
            stats = self.engine.compute_gradients(self.inputs(batches))
        with timing("optimizer"):
            self.engine.update(stats, *rates)
        return stats

    def evaluate(self, global_batches: Iterable[Sequence[MicroBatch]]) -> float:
        return self.engine.evaluate(map(self.inputs, global_batches))

    def inputs(self, batches: Sequence[MicroBatch]) -> Sequence[MicroBatch]:
        """The micro-batches as the main model's loss needs them."""
        return batches

    def take_metrics(self) -> dict[str, float]:
        """The means of the layers' metrics since the last call."""
        return self.engine.metrics.take_means()

    def finish_param_sync(self) -> None:
        """Waits until no weights are under way."""
        for engine in self.engines:
            engine.state.finish_param_sync()


class Recipe:
    """A training command's algorithm, models and data. These are pretraining's."""

    algorithm: ClassVar[type[Algorithm]] = Algorithm
    reader: ClassVar[type[BatchReader]] = BatchReader
    #: The loss's name in the log.
    loss_name = "lm loss"
    #: Whether the models that the flags name only stand in for ones that are yet to be trained.
    is_preflight = False

    def model(self, config: TrainConfig, gpt: PipeModel, own_layers: list[str]) -> PipeModel:
        """The main model, made from the GPT of the flags as the user has customized it."""
        return gpt

    def engines(
        self, job: "TrainingJob", gpt: PipeModel, customize: Customize | None
    ) -> tuple[EngineSpec, ...]:
        """The job's main model, and the others that share its ranks."""
        return job.engines

    def check_data(self, config: TrainConfig, tokenizer: Tokenizer, targets: Targets) -> None:
        check_files(config.data, tokenizer, targets)

    def check_logs(self, config: TrainConfig) -> None:
        if (path := config.logging.metrics_file) and not config.run.eval_only:
            refuse_other_contents(path, "--metrics-file", "consumed_samples")

    def open_data(
        self, config: TrainConfig, tokenizer: Tokenizer, resume: ResumePoint, targets: Targets
    ) -> Corpus:
        try:
            return open_corpus(
                config.data,
                tokenizer,
                seq_length=config.batch.seq_length,
                seed=config.run.seed,
                targets=targets,
                history=resume.data_history,
            )
        except MemoryError:
            raise UserError(
                f"the indexes of {targets.train:,} training and {targets.valid:,} validation "
                "samples do not fit in memory. Check the run's length and --eval-iters."
            ) from None


PRETRAINING = Recipe()
