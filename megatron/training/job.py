"""Everything that a rank can work out and check alone, before it waits for any other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from megatron.checkpoint.folder import check_can_save
from megatron.checkpoint.manifest import Damaged
from megatron.config.errors import UserError
from megatron.config.flags.command_line import Request
from megatron.config.launch import Launch
from megatron.config.topology import Topology
from megatron.config.training import TrainConfig
from megatron.data.corpus import Corpus, Targets, check_files, open_corpus
from megatron.data.tokenizer import Tokenizer
from megatron.model.batch import MicroBatch
from megatron.model.build import own_layers
from megatron.model.gpt import gpt
from megatron.model.spec import PipeModel
from megatron.optim.learning_rate import LearningRateSchedule
from megatron.optim.rules import choose_rule
from megatron.parallel.device import Hardware, check_card, choose_hardware, idle_flags
from megatron.pipeline.layout import PipelineLayout
from megatron.planner.advice import check_fits, graph_obstacle_here
from megatron.pretrained.hf.generation_config import keep_generation
from megatron.pretrained.inheritance import choose_tokenizer
from megatron.pretrained.reader import require_own_layers
from megatron.training.batch_schedule import BatchSchedule
from megatron.training.identity import Identity
from megatron.training.resume import ResumePoint, find_resume_point, with_resumed_batch_size
from megatron.training.schedule_choice import choose_learning_rate
from megatron.training.sources import identify_models, with_exact_models

#: Is given the GPT that the flags describe, and returns the model to train.
Customize = Callable[[PipeModel], PipeModel]

_LENGTHS = "train_iters", "train_samples", "train_tokens", "epochs"


class Recipe:
    """A job's model and data. These are pretraining's, and other commands have their own."""

    #: Whether the job's model generates text.
    decodes = False
    #: Whether all micro-batches have the same numbers of samples and positions.
    has_fixed_shape = True
    #: Whether the models that the flags name only stand in for ones that are yet to be trained.
    is_preflight = False

    def document_masks(self, config: TrainConfig) -> tuple[bool, ...]:
        """For each kind of micro-batch that it makes, whether that has a `document_start`."""
        return (config.data.reset_attention_mask,)

    def model(self, config: TrainConfig, tokenizer: Tokenizer) -> PipeModel:
        return gpt(config.model, tokenizer.vocab_size, config.batch.seq_length)

    def check_data(self, config: TrainConfig, tokenizer: Tokenizer, targets: Targets) -> None:
        check_files(config.data, tokenizer, targets)

    def open_data(self, job: "Job", targets: Targets) -> Corpus:
        corpus = open_data(job.config, job.tokenizer, job.resume, job.batch_schedule)
        if job.config.run.eval_only and not (corpus.valid or corpus.test):
            raise UserError("there is no validation or test data. Give them a share of --split.")
        return corpus

    def companions(self, job: "Job") -> list["Job"]:
        """The other models that share the job's ranks."""
        return []

    def trial_batch(self, batch: MicroBatch) -> MicroBatch:
        """A made-up batch for the kernels' check, with whatever else the last layers read."""
        return batch


PRETRAINING = Recipe()


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    config: TrainConfig
    launch: Launch
    topology: Topology
    hardware: Hardware
    tokenizer: Tokenizer
    layout: PipelineLayout
    resume: ResumePoint
    batch_schedule: BatchSchedule
    learning_rate: LearningRateSchedule
    notices: tuple[str, ...]
    #: What keeps this rank from training with CUDA graphs, if anything does.
    graph_obstacle: str | None
    identity: Identity
    #: The layers in which `customize` departs from the GPT of the flags.
    own_layers: list[str]

    @cached_property
    def corpus(self) -> Corpus:
        """Building its indexes may take minutes."""
        return self.recipe.open_data(self, _targets(self.config, self.batch_schedule))


def prepare(
    request: Request,
    customize: Customize | None = None,
    recipe: Recipe = PRETRAINING,
    damage: Sequence[Damaged] = (),
) -> Job:
    """It takes seconds. `damage` is what an attempt to load has already found."""
    is_restart = request.launch.restarts > 0
    config = with_resumed_batch_size(request.config, request.topology.dp, is_restart)
    hardware = choose_hardware(config.launch, request.launch)
    precision_notices = check_card(config, hardware.device)
    choose_rule(config.optimizer, hardware.device)
    tokenizer = choose_tokenizer(config)
    config.model.padded_vocab_size(tokenizer.vocab_size, request.topology.tp)
    plain = recipe.model(config, tokenizer)
    model = customize(plain) if customize else plain
    if not isinstance(model, PipeModel) or len(model.layers) < 2:
        raise UserError("`customize` must return a PipeModel of at least two layers.")
    layout = PipelineLayout.of(model, config.parallel, config.model.num_layers)

    identity, own = Identity.of(config, tokenizer), own_layers(model, plain)
    resume = find_resume_point(config, tokenizer, is_restart, damage, identity)
    if resume.checkpoint:
        resume.checkpoint.check_fits(layout.shapes)
        keep_generation(tokenizer, resume.checkpoint)
    config = with_exact_models(config, resume)
    notices = [
        *hardware.notices,
        *precision_notices,
        *idle_flags(config, hardware.device),
        *request.notices,
        *resume.notices,
        *(resume.pretrained.check_fits(layout.shapes) if resume.pretrained else ()),
        *_check_own_layers(config, resume, own),
    ]
    batch_schedule = resume.batch_schedule.continued(config.batch, request.topology.dp)
    learning_rate = LearningRateSchedule(peak=0, warmup_end=0)
    if not config.run.eval_only:
        notices += _check_is_unfinished(config, resume, batch_schedule, recipe)
        learning_rate, changes = choose_learning_rate(config, resume, batch_schedule)
        notices += changes
        if config.checkpoint.save:
            check_can_save(config.checkpoint.save, resume.continued, resume.superseded)
    recipe.check_data(config, tokenizer, _targets(config, batch_schedule))
    job = Job(
        recipe,
        config,
        request.launch,
        request.topology,
        hardware,
        tokenizer,
        layout,
        resume,
        batch_schedule,
        learning_rate,
        tuple(notices),
        graph_obstacle_here(
            config, request.topology, layout, hardware.device, request.launch.local_size
        ),
        identity,
        own,
    )
    companions = recipe.companions(job)
    sources = [each.resume.pretrained for each in companions if each.resume.pretrained]
    for checkpoint in filter(None, (each.checkpoint for each in sources)):
        require_own_layers(checkpoint, ())
    if not recipe.is_preflight:
        models = identify_models(request.config, config, resume, sources)
        job = replace(job, identity=replace(identity, models=models))
    others = [(each.config, each.layout) for each in companions]
    check_fits(config, job.topology, layout, hardware.device, job.launch.local_size, others)
    return job


def _check_own_layers(config: TrainConfig, resume: ResumePoint, own: list[str]) -> list[str]:
    """Only a new run of pretraining may leave out some of those that its weights had."""
    checkpoint = resume.pretrained.checkpoint if resume.pretrained else resume.checkpoint
    if checkpoint is None:
        return []
    if resume.past_identity or config.run.eval_only or config.command != TrainConfig.command:
        require_own_layers(checkpoint, own)
    missing = [name for name in checkpoint.own_layers if name not in own]
    return [f"Own layers of {checkpoint.path} that are left out: {', '.join(missing)}"] * bool(
        missing
    )


def _check_is_unfinished(
    config: TrainConfig, resume: ResumePoint, batch_schedule: BatchSchedule, recipe: Recipe
) -> list[str]:
    """The last jobs of a chain find their run finished. Any other job was meant to train."""
    done = resume.counters.iteration
    if not (resume.checkpoint and done and done == batch_schedule.last_iteration):
        return []
    folder = resume.checkpoint.path.parent
    state = f"run in {folder} has finished, at iteration {done}, so nothing is left to train"
    advice = (
        f"For a new run from its weights, use --pretrained-checkpoint {folder}, and another folder "
        "for --save and --load. To lengthen this one, raise its length and add "
        "--override-lr-scheduler."
    )
    # A stand-in's model flags need not be those of the model that the run had.
    spared = *_LENGTHS, *(dict(config.model.flags()) if recipe.is_preflight else ())
    changes = [words for name, words in resume.changes.items() if name not in spared]
    if changes and config.saves:
        raise UserError(f"the {state} with what has changed: {', '.join(changes)}. {advice}")
    return [f"The {state}. {advice}"]


def open_data(
    config: TrainConfig, tokenizer: Tokenizer, resume: ResumePoint, batch_schedule: BatchSchedule
) -> Corpus:
    targets = _targets(config, batch_schedule)
    try:
        return open_corpus(
            config.data,
            tokenizer,
            seq_length=config.batch.seq_length,
            seed=config.run.seed,
            targets=targets,
            history=resume.data,
        )
    except MemoryError:
        raise UserError(
            f"the indexes of {targets.train:,} training and {targets.valid:,} validation samples "
            "do not fit in memory. Check the run's length and --eval-iters."
        ) from None


def _targets(config: TrainConfig, batch_schedule: BatchSchedule) -> Targets:
    """Megatron's sample counts, since the order depends on them."""
    batch, run = config.batch, config.run
    evaluation = run.eval_iters * batch.full_size
    train = max(batch.run_samples, batch_schedule.consumed(batch_schedule.last_iteration))
    valid = (batch_schedule.last_iteration // run.eval_interval + 1) * evaluation
    return Targets(0 if run.eval_only else train, valid, evaluation)
