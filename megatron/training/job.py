"""A training job: everything that a rank works out and checks alone, before it meets the others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from megatron.checkpoint.manifest import Damaged
from megatron.config.batch import RUN_LENGTHS
from megatron.config.errors import UserError
from megatron.config.fields import flag_name
from megatron.config.job import Opened, Request
from megatron.config.run import SPIKE_FLAGS
from megatron.config.training import TrainConfig
from megatron.data.corpus import Corpus, Targets
from megatron.data.files import JSON, digest
from megatron.data.stream import BlendedStream
from megatron.data.tokenizer import Tokenizer
from megatron.engine.spec import EngineSpec, chosen_customize, customized_gpt
from megatron.launch.agreement import Facts, fingerprinted, flag_facts, plain_facts
from megatron.launch.job import Job
from megatron.launch.rank import run_rank
from megatron.model.sketch import unread_flags
from megatron.model.spec import Customize
from megatron.optim.learning_rate import LearningRateSchedule, unit_of
from megatron.optim.rules import check_rules
from megatron.parallel.device import checked_hardware
from megatron.parallel.world import World
from megatron.pipeline.layout import PipelineLayout
from megatron.planner.memory import graph_obstacle
from megatron.pretrained.hf.generation_config import keep_generation
from megatron.pretrained.inheritance import choose_tokenizer
from megatron.pretrained.reader import Pretrained, require_own_layers
from megatron.training.algorithm import PRETRAINING, Recipe
from megatron.training.batch_schedule import BatchSchedule
from megatron.training.identity import Identity, input_label
from megatron.training.resume import ResumePoint
from megatron.training.schedule_choice import choose_learning_rate
from megatron.training.sources import identify_models, with_exact_models
from megatron.training.start import find_resume_point, with_resumed_defaults

#: Beside the layout, these decide which messages the ranks send, and when.
_IN_STEP = """
    eval_only eval_interval eval_iters exit_interval check_replicas_interval save_interval
    keep_every no_save_optim log_params_norm log_num_zeros_in_grad max_rollbacks
""".split()  # noqa: SIM905
#: The keys under which a data history says where files lie. Nodes may differ in that.
_PLACES = "prefix", "path", "name"


@dataclass(frozen=True, kw_only=True)
class Outline:
    """What a job's other models are made from. A plan has this without devices or data."""

    config: TrainConfig
    tokenizer: Tokenizer
    own_layers: list[str]
    resume: ResumePoint
    opened: Opened


@dataclass(frozen=True, kw_only=True)
class TrainingJob(Job, Outline):
    """A job with data, a place to start from, and the schedules of its batches and its rate."""

    config: TrainConfig
    recipe: Recipe
    batch_schedule: BatchSchedule
    learning_rate: LearningRateSchedule
    identity: Identity
    #: The flags that ask for this job again.
    flags: Mapping[str, object]
    #: Prepares the job as a restart would find it, given the damage that loading has found.
    restarted: Callable[[Sequence[Damaged]], "TrainingJob"]

    @cached_property
    def corpus(self) -> Corpus:
        """The run's data. Building its indexes may take minutes."""
        targets = sample_targets(self.config, self.batch_schedule)
        corpus = self.recipe.open_data(self.config, self.tokenizer, self.resume, targets)
        if self.config.run.eval_only and not (corpus.valid or corpus.test):
            raise UserError("there is no validation or test data. Give them a share of --split.")
        return corpus

    @property
    def graph_obstacle(self) -> str | None:
        return self.engines[0].graph_obstacle

    @property
    def folder(self) -> Path:
        return self.config.checkpoint.save or Path()

    def open_data(self) -> None:
        _ = self.corpus

    def facts(self) -> Facts:
        identity, resume, flags = self.identity, self.resume, dict(self.config.flags())
        in_step = *_IN_STEP, *SPIKE_FLAGS
        facts = plain_facts({"the command": identity.command}) | flag_facts(identity.settings)
        facts |= super().facts() | flag_facts({name: flags[name] for name in in_step})
        named = {input_label(key): each for key, each in identity.inputs.items()}
        named |= {flag_name(flag): each for flag, each in identity.models.items()}
        facts |= {label: fingerprinted(*astuple(each)) for label, each in named.items()}
        if checkpoint := resume.checkpoint or (resume.foreign and resume.foreign.source):
            facts["the checkpoint"] = fingerprinted(str(checkpoint.path), checkpoint.fingerprint)
        state = {"the state at the start": asdict(resume.counters), "saving": self.config.saves}
        facts |= plain_facts(state | {"the learning rate": asdict(self.learning_rate)})
        facts |= plain_facts({"the number of rollbacks": len(self.batch_schedule.rollbacks)})
        corpus, consumed = self.corpus, self.batch_schedule.consumed(resume.counters.iteration)
        histories = {"training": corpus.history(consumed)}
        for split, groups in ("validation", corpus.valid), ("test", corpus.test):
            blends = (each for each in groups.values() if isinstance(each, BlendedStream))
            histories[split] = [len(groups), *(each.history(0).to_json() for each in blends)]
        for split, history in histories.items():
            facts[f"the {split} stream"] = fingerprinted("one", digest(_without_places(history)))
        return facts


def run_job(
    request: Request[TrainConfig],
    work: Callable[[TrainingJob, World], None],
    customize: Customize | None = None,
    recipe: Recipe = PRETRAINING,
) -> None:
    """Prepares this rank's job, meets the other ranks, and calls `work`."""
    run_rank(request, partial(prepare, request, customize, recipe), work)


def prepare(
    request: Request[TrainConfig],
    customize: Customize | None = None,
    recipe: Recipe = PRETRAINING,
    damage: Sequence[Damaged] = (),
) -> TrainingJob:
    """Checks everything that a rank can check before it meets the others.

    `damage` is what an attempt to load has already found.
    """
    topology, is_restart = request.topology, request.launch.restarts > 0
    restart = replace(request, launch=replace(request.launch, restarts=request.launch.restarts + 1))
    restarted = partial(prepare, restart, customize, recipe)
    config = with_resumed_defaults(request.config, topology.dp, is_restart)
    hardware = checked_hardware(config, request.launch)
    tokenizer = choose_tokenizer(config, request.opened)
    if optimizer := config.engine.optimizer:
        check_rules(optimizer, hardware.device)
    config.model.padded_vocab_size(tokenizer.vocab_size, topology.tp)
    customize = chosen_customize(config.own_code, customize)
    gpt, own = customized_gpt(config.model, tokenizer.vocab_size, customize)
    layout = PipelineLayout.of(recipe.model(config, gpt, own), config.engine)

    identity = Identity.of(config, tokenizer)
    resume = find_resume_point(config, tokenizer, is_restart, damage, identity, request.opened)
    notices = [*hardware.notices, *request.notices, *resume.notices]
    notices += _check_source(config, resume, layout, own)
    if unread := unread_flags(layout.declared, config.model):
        notices.append(f"These have no effect on your own layers: {' '.join(unread)}")
    if resume.checkpoint:
        keep_generation(tokenizer, resume.checkpoint)
    config = with_exact_models(config, resume, request.opened)
    unit = unit_of(config.learning_rate, config.batch)
    batch_schedule = resume.batch_schedule.continued(config.batch, topology.dp, unit)
    learning_rate = LearningRateSchedule(peak=0, warmup_end=0)
    if not config.run.eval_only:
        notices += _check_is_unfinished(config, resume, batch_schedule, recipe)
        learning_rate, changes = choose_learning_rate(config, resume, batch_schedule)
        notices += changes
        if config.checkpoint.save:
            resume.check_can_save(config.checkpoint.save)
    recipe.check_data(config, tokenizer, sample_targets(config, batch_schedule))
    job = TrainingJob(
        config=config,
        launch=request.launch,
        topology=topology,
        hardware=hardware,
        tokenizer=tokenizer,
        engines=(resume.loading(EngineSpec(config.engine, layout, tokenizer.vocab_size)),),
        own_layers=own,
        notices=tuple(notices),
        recipe=recipe,
        resume=resume,
        batch_schedule=batch_schedule,
        learning_rate=learning_rate,
        identity=identity,
        flags=request.flags,
        restarted=restarted,
        opened=request.opened,
    )
    return _completed(job, recipe.engines(job, gpt, customize), typed=request.config)


def _completed(job: TrainingJob, engines: Sequence[EngineSpec], typed: TrainConfig) -> TrainingJob:
    """The job with all its models, once they are known to be the run's and to fit."""
    main, *others = engines
    main = replace(main, graph_obstacle=graph_obstacle(job.workload()))
    job = replace(job, engines=(main, *others))
    if not job.recipe.is_preflight:
        sources = [each.source for each in others if isinstance(each.source, Pretrained)]
        models = identify_models(typed, job.config, job.resume, sources, job.opened)
        job = replace(job, identity=replace(job.identity, models=models))
    job.check_fits()
    return job


def _check_source(
    config: TrainConfig, resume: ResumePoint, layout: PipelineLayout, own: list[str]
) -> list[str]:
    """Checks the first weights against the model. Only new pretraining may drop own layers."""
    checkpoint = resume.pretrained.checkpoint if resume.pretrained else resume.checkpoint
    if resume.past_identity or config.run.eval_only or config.command != TrainConfig.command:
        require_own_layers(checkpoint, own)
    if resume.checkpoint:
        resume.checkpoint.check_fits(layout.shapes)
    if resume.foreign and (odd := resume.foreign.model(False).check_fits(layout.shapes)):
        raise UserError(
            f"this model has other weights than {resume.path}. {odd[0]}. To start from those that "
            "it has, name it in --pretrained-checkpoint."
        )
    notices = resume.pretrained.check_fits(layout.shapes) if resume.pretrained else []
    if checkpoint and (missing := [name for name in checkpoint.own_layers if name not in own]):
        notices.append(f"Own layers of {checkpoint.path} that are left out: {', '.join(missing)}")
    return notices


def _check_is_unfinished(
    config: TrainConfig, resume: ResumePoint, batch_schedule: BatchSchedule, recipe: Recipe
) -> list[str]:
    """The last jobs of a chain find their run finished. Any other job was meant to train."""
    done = resume.counters.iteration
    if not (resume.path and done and done == batch_schedule.last_iteration):
        return []
    if config.learning_rate.lr_anneal_style and "lr_anneal_style" in resume.changes:
        raise UserError(
            f"the run's length leaves no iteration after {done} to anneal in. It counts from the "
            f"start of the run that saved {resume.path}, so raise it."
        )
    folder = resume.path.parent
    state = f"run in {folder} has finished, at iteration {done}, so nothing is left to train"
    advice = (
        f"For a new run from its weights, use --pretrained-checkpoint {folder}, and another folder "
        "for --save and --load. To lengthen this one, raise its length and add "
        "--override-lr-scheduler."
    )
    # A stand-in's model flags need not be those of the model that the run had.
    spared = *RUN_LENGTHS, "epochs", *(dict(config.model.flags()) if recipe.is_preflight else ())
    changes = [words for name, words in resume.changes.items() if name not in spared]
    if changes and config.saves:
        raise UserError(f"the {state} with what has changed: {', '.join(changes)}. {advice}")
    return [f"The {state}. {advice}"]


def sample_targets(config: TrainConfig, batch_schedule: BatchSchedule) -> Targets:
    """Megatron's sample counts, since the order depends on them."""
    batch, run = config.batch, config.run
    evaluation = run.eval_iters * batch.full_size
    train = batch_schedule.consumed(batch_schedule.last_iteration)
    if len(batch_schedule.stages) < 2:  # Megatron's count takes all samples to be of one length.
        train = max(batch.run_samples, train)
    valid = (batch_schedule.last_iteration // run.eval_interval + 1) * evaluation
    return Targets(0 if run.eval_only else train, valid, evaluation)


def _without_places(history: JSON) -> JSON:
    if isinstance(history, dict):
        return {k: _without_places(v) for k, v in history.items() if k not in _PLACES}
    return [*map(_without_places, history)] if isinstance(history, list) else history
