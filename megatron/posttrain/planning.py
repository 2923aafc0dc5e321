"""A step as the planner sees it, from its models' settings alone, and flags that make it fit."""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from megatron.config.batch import RUN_LENGTHS
from megatron.config.errors import UserError
from megatron.config.fields import flag_name
from megatron.config.flags.command_line import plan_request
from megatron.config.flags.posttrain_commands import Given, step_request
from megatron.config.job import Request
from megatron.config.plan import PlanConfig
from megatron.config.posttrain import PostTrainConfig, RlConfig
from megatron.config.tokenizer import TokenizerConfig
from megatron.data.tokenizer import NullTokenizer, Tokenizer
from megatron.engine.spec import EngineSpec, chosen_customize, customized_gpt
from megatron.launch.job import workload_of
from megatron.pipeline.layout import PipelineLayout
from megatron.planner.cluster import Cluster
from megatron.planner.search import Candidate, search, search_larger
from megatron.planner.workload import Workload
from megatron.posttrain.entry import preflight
from megatron.pretrained.inheritance import choose_tokenizer, inherit, open_pretrained
from megatron.training.job import Outline
from megatron.training.resume import ResumePoint

_SUGGESTED_RANK = 16
#: A rollout's rows are divided by this, as often as is needed.
_FEWER_ROWS = 4


class PlannedStep(NamedTuple):
    """A step with all its models, on the machines that the plan's flags describe."""

    request: Request[PostTrainConfig]
    plan: PlanConfig
    work: Workload
    vocab_size: int

    @property
    def world_size(self) -> int:
        return self.plan.world_size or self.request.topology.size


class Remedy(NamedTuple):
    """The fastest layout that fits, once some flags have been added."""

    #: What becomes of the training, in a few words.
    title: str
    added: Given
    found: Candidate

    @property
    def added_flags(self) -> list[str]:
        return [_spelled(name, value) for name, value in self.added.items()]


class _Savings(NamedTuple):
    """Flags that trade time for memory, and leave the maths alone."""

    #: Each offload is one step, and so is each division of a rollout's rows.
    steps: int
    flags: Given


def _spelled(name: str, value: object) -> str:
    words = () if value is True else value if isinstance(value, tuple) else (value,)
    return " ".join([flag_name(name), *map(str, words)])


def plan_step(kind: type[PostTrainConfig], given: Given) -> PlannedStep:
    """Opens no weights and no records."""
    if not given.keys() & RUN_LENGTHS:
        given = {"epochs": 1.0} | given
    request, plan = plan_request(given, partial(step_request, kind, environ=None, inherit=inherit))
    config, opened, step = request.config, request.opened, preflight(kind.command)
    request = replace(request, notices=(*request.notices, *config.notices()))
    tokenizer, customize = _tokenizer(request), chosen_customize(config.own_code)
    vocab_size = tokenizer.vocab_size
    config.model.padded_vocab_size(vocab_size, request.topology.tp)
    gpt, own = customized_gpt(config.model, vocab_size, customize)
    layout = PipelineLayout.of(step.model(config, gpt, own), config.engine)
    outline = Outline(
        config=config, tokenizer=tokenizer, own_layers=own, resume=ResumePoint(), opened=opened
    )
    main, others = (
        EngineSpec(config.engine, layout, vocab_size),
        step.companions(outline, gpt, customize),
    )
    cluster = Cluster.planned(config, plan, plan.world_size or request.topology.size)
    work = workload_of([main, *others], request.topology, cluster)
    return PlannedStep(request, plan, work, vocab_size)


def _tokenizer(request: Request[PostTrainConfig]) -> Tokenizer:
    """The run's tokenizer. An actor that has only its config.json shares the reward model's.

    Models with one tokenizer may differ in their spare embeddings, as Pythia's sizes do.
    """
    config, opened = request.config, request.opened
    chosen = choose_tokenizer(config, opened)
    reward = config.rewards.reward_checkpoint if isinstance(config, RlConfig) else None
    if not reward or config.tokenizer != TokenizerConfig() or not isinstance(chosen, NullTokenizer):
        return chosen
    scorer = open_pretrained(reward, opened=opened)
    theirs = scorer.tokenizer() or NullTokenizer(scorer.model.vocab_rows(0))
    return theirs if theirs.vocab_size <= chosen.vocab_size else chosen


def remedies(step: PlannedStep, given: Given) -> list[Remedy]:
    """From the training that was asked for to the leanest, each on the fewest ranks that it needs.

    One is left out if an earlier one needs no more ranks and no more savings.
    """
    found: list[Remedy] = []
    least = None
    for title, changes in _leaner_trainings(step):
        with contextlib.suppress(UserError):  # The user's other flags may rule it out.
            for savings, candidate in itertools.islice(_fitting(step, given | changes), 1):
                cost = candidate.work.topology.size, savings.steps
                if least is None or cost < least:
                    found.append(Remedy(title, changes | savings.flags, candidate))
                    least = cost
        if least == (step.world_size, 0):
            break
    return found


def _fitting(step: PlannedStep, given: Given) -> Iterator[tuple[_Savings, Candidate]]:
    """The savings that make it fit, fewest first, on the fewest ranks on which all of them do."""
    kind, ranks, budget = type(step.request.config), step.world_size, step.work.cluster.usable
    *milder, savings = _savings(step)
    leanest = plan_step(kind, given | savings.flags).work
    if not (found := search(leanest, ranks, budget)):
        if not (larger := search_larger(leanest, ranks, budget)):
            return
        found, ranks = [larger], larger.work.topology.size
    for some in milder:
        work = replace(plan_step(kind, given | some.flags).work, cluster=found[0].work.cluster)
        yield from ((some, each) for each in search(work, ranks, budget))
    yield savings, found[0]


def _leaner_trainings(step: PlannedStep) -> Iterator[tuple[str, Given]]:
    """Each changes the maths further."""
    config, cluster, changes = step.request.config, step.work.cluster, Given()
    yield "With the same maths", {}
    if config.precision.name == "fp32" and not cluster.is_cpu:
        changes = {"bf16" if cluster.card.has_tf32_and_bf16 else "fp16": True}
        yield "In 16 bits", changes
    if not config.lora.lora_rank:
        changes = changes | {"lora_rank": _SUGGESTED_RANK}
        yield "With LoRA", changes
    if not config.lora.only_optimize_lora:
        changes = changes | {"only_optimize_lora": True}
        yield "Training only the adapters", changes
    # Rollouts hold a merged copy of each adapted matrix.
    if step.work.config.rollouts and not config.lora.set_flags("lora_targets"):
        yield "With adapters on attention alone", changes | {"lora_targets": ("attention",)}


def _savings(step: PlannedStep) -> list[_Savings]:
    """Every choice of savings, from none to all."""
    flags, rollouts = dict(step.request.config.flags()), step.work.config.rollouts
    offloads = ("offload_reference_model", "optimizer_cpu_offload") * (not step.work.cluster.is_cpu)
    choices: list[list[Given]] = [
        [{}, {name: True}] for name in offloads if flags.get(name) is False
    ]
    rows, batches = rollouts.rows if rollouts else 0, [Given()]
    while rows := rows // _FEWER_ROWS:
        batches.append({"per_device_generation_batch_size": rows})
    found = []
    for picked in itertools.product(*map(enumerate, (batches, *choices))):
        steps, some = zip(*picked, strict=True)
        found.append(_Savings(sum(steps), dict(ChainMap(*some))))
    return sorted(found, key=lambda each: each.steps)
