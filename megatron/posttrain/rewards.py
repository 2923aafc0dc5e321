"""Judges a round's answers, by reward functions and a reward model.

One rank of each replica calls the functions on that replica's answers. The rewards then go to all
ranks, in the order of the stream, so whatever is made of them is the same on any layout.
"""

import json
import operator
import re
import statistics
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from megatron.config.notices import log
from megatron.config.posttrain import RlConfig
from megatron.data.files import JSON
from megatron.data.tokenizer import Tokenizer
from megatron.data.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.parallel.world import World
from megatron.posttrain.reward_functions import Answer, RewardFunctions
from megatron.posttrain.reward_process import Verdict
from megatron.posttrain.rollout import Answered, Rollout
from megatron.posttrain.rows import upload
from megatron.posttrain.streams import Mix
from megatron.training.job import TrainingJob
from megatron.training.log_files import LogFile, despite_disk_faults
from megatron.training.reports.stale import supersede_rows


class Rewards(NamedTuple):
    """The rewards of all replicas' answers in a round, on the host."""

    #: The number of the round's first answer.
    first: int
    #: float64: the weighted sums.
    totals: Tensor
    #: False where every function gave None.
    is_judged: Tensor

    def of(self, batch: Answered, values: Tensor) -> Tensor:
        """From a value for each answer of the round to one a row, on the batch's device."""
        own = values[[each.number - self.first for each in batch.rollouts]]
        return upload(own.float(), batch.tokens.device)


class _Findings(NamedTuple):
    """What some ranks know of a round."""

    #: By an answer's number, and by the number of a function or the model.
    rewards: dict[tuple[int, int], float | None]
    #: What the functions have logged.
    metrics: list[tuple[str, float]]
    #: By an answer's number, its row for --answers-file.
    rows: dict[int, dict[str, JSON]]

    def merged(self, other: "_Findings") -> "_Findings":
        rewards, metrics, rows = other
        return _Findings(self.rewards | rewards, self.metrics + metrics, self.rows | rows)


class Judge:
    """A run's reward functions and weights, with the log of what they give."""

    def __init__(self, job: TrainingJob, world: World) -> None:
        config = cast(RlConfig, job.config)
        self._job, self._world, self._config = job, world, config.rewards
        self._silent, self._has_warned = _special_ids(job.tokenizer), False
        self._logged: defaultdict[str, list[float]] = defaultdict(list)
        self._speaks = world.tp_group.rank == world.pp_group.rank == 0
        self._functions = self._answers = None
        world.heartbeat.enter("loading the reward functions")
        with world.together():
            if self._speaks and (references := self._config.reward_function):
                streams = job.corpus.train, *job.corpus.valid.values(), *job.corpus.test.values()
                tables = [each.columns for each in streams if isinstance(each, Mix)]
                self._functions = RewardFunctions(
                    references, tables, config.reward_seconds, world.heartbeat
                )
            if world.is_last and (path := self._config.answers_file):
                if job.resume.repeats_itself:
                    start = job.resume.counters
                    with despite_disk_faults(path):
                        supersede_rows(path, start.iteration, start.owes_validation)
                self._answers = LogFile(path)
                weakref.finalize(self, self._answers.close)

    def __call__(
        self,
        rollouts: Sequence[Rollout],
        scores: Mapping[int, float],
        iterations: int,
        is_training: bool,
    ) -> Rewards:
        """`scores` are the reward model's, by the answers' numbers, and `iterations` are done."""
        rollouts, sources = sorted(rollouts, key=lambda r: r.number), len(self._config.names)
        own = _Findings({(n, sources - 1): score for n, score in scores.items()}, [], {})
        first = rollouts[0].number - self._world.dp_group.rank * len(rollouts)
        with self._world.together():
            if self._speaks and self._config.reads_records:
                own = own.merged(self._findings(rollouts, first, iterations))
        found = self._world.control.combine(own, _Findings.merged)
        numbers = range(first, first + len(found.rewards) // sources)
        table = [[found.rewards[n, source] for source in range(sources)] for n in numbers]
        totals = [self._total(each) for each in table]
        self._log(table, totals, found.metrics)
        if self._answers:
            start = {"iteration": iterations + is_training, "is_held_out": not is_training}
            for n, row in sorted(found.rows.items()):
                shares = dict(zip(self._config.names, table[n - first], strict=True))
                judged = {"reward": totals[n - first], "rewards": shares}
                self._answers.append(json.dumps(start | row | judged).encode() + b"\n")
        values = torch.tensor([each or 0 for each in totals], dtype=torch.float64)
        return Rewards(first, values, torch.tensor([each is not None for each in totals]))

    def record(self, name: str, value: float) -> None:
        self._logged[name].append(value)

    def means(self) -> dict[str, float]:
        return {name: statistics.fmean(values) for name, values in self._logged.items() if values}

    def take_means(self) -> dict[str, float]:
        means = self.means()
        self._logged.clear()
        return means

    def _findings(self, rollouts: Sequence[Rollout], first: int, iterations: int) -> _Findings:
        answers, verdicts = list(map(self._answer, rollouts)), list[Verdict]()
        if self._functions:
            last = self._job.batch_schedule.last_iteration
            state = SimpleNamespace(global_step=iterations, max_steps=last)
            verdicts = self._functions(answers, state)
        found, numbers = _Findings({}, [], {}), [each.number for each in rollouts]
        for rollout, answer in zip(rollouts, answers, strict=True):
            if self._config.answers_file and rollout.number < first + self._config.logged_answers:
                found.rows[rollout.number] = {
                    "record": answer.question.place,
                    "prompt": answer.question.prompt,
                    "answer": answer.text,
                    "is_truncated": not rollout.has_ended,
                }
        for source, (name, verdict) in enumerate(zip(self._config.names, verdicts, strict=False)):
            found.rewards.update(zip(((n, source) for n in numbers), verdict.rewards, strict=True))
            found.metrics.extend((f"{name}/{_plain(k)}", value) for k, value in verdict.metrics)
            for column, values in verdict.extras.items():
                for number, value in zip(numbers, values, strict=False):
                    found.rows.get(number, {}).setdefault("extra", {})[column] = value
        return found

    def _answer(self, rollout: Rollout) -> Answer:
        """Ids past the tokenizer's have no text."""
        assert rollout.question
        tokenizer, ids = self._job.tokenizer, rollout.answer
        said = ids[: len(ids) - rollout.has_ended]
        said = [each for each in said if each < tokenizer.vocab_size and each not in self._silent]
        return Answer(rollout.question, tokenizer.decode(said), ids)

    def _total(self, rewards: Sequence[float | None]) -> float | None:
        if all(each is None for each in rewards):
            return None
        return sum(map(operator.mul, self._config.weights, (each or 0 for each in rewards)))

    def _log(
        self,
        table: Sequence[Sequence[float | None]],
        totals: Sequence[float | None],
        metrics: list[tuple[str, float]],
    ) -> None:
        columns = {"reward": totals}
        if self._config.reward_function:
            names = (f"rewards/{name}" for name in self._config.names)
            columns |= dict(zip(names, zip(*table, strict=True), strict=True))
        for name, values in columns.items():
            self._logged[name] += (each for each in values if each is not None)
        for name, value in sorted(metrics):
            self.record(f"rewards/{name}", value)
        if None in totals and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"All reward functions gave None for {totals.count(None)} of a round's "
                f"{len(totals)} answers. Such answers count as neither good nor bad."
            )


def _special_ids(tokenizer: Tokenizer) -> set[int]:
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return set()
    added = tokenizer.full_definition().get("added_tokens", ())
    return {token["id"] for token in added if token.get("special")}


def _plain(name: str) -> str:
    """A metric's name that keeps a line of the log whole."""
    return re.sub(r"[^\w./-]", "_", name[:64])
