"""Our models as a model of lm-evaluation-harness. Every rank runs the same tasks."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lm_eval
import yaml
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table

from megatron.config.errors import UserError
from megatron.config.inference import EvaluateConfig
from megatron.data.files import JSON
from megatron.inference.scoring import Scorer, Span, windows
from megatron.inference.text import Writer

_NEW_TOKENS = 256
_LIMITS = "max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens"


class HarnessModel(LM):  # type: ignore[misc]
    """Contexts are cut on the left to fit `length`, as the harness does for its own models."""

    def __init__(self, scorer: Scorer, writer: Writer, length: int) -> None:
        super().__init__()
        self._scorer, self._writer, self._length = scorer, writer, length
        self._encode, self._start = writer.tokenizer.encode, writer.tokenizer.eod

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        spans = [self._span(*request.args) for request in requests]
        by_length = sorted(range(len(spans)), key=lambda place: -len(spans[place].ids))
        scores = self._scorer.scores(spans[place] for place in by_length)
        return [score for _, score in sorted(zip(by_length, scores, strict=True))]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        texts = ([self._start, *self._encode(request.args[0])] for request in requests)
        of_texts = [list(windows(ids, self._length, self._length)) for ids in texts]
        scores = self._scorer.scores(itertools.chain.from_iterable(of_texts))
        return [sum(next(scores).log_probability for _ in spans) for spans in of_texts]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        answers = []
        for options, alike in itertools.groupby(requests, lambda request: request.args[1]):
            if options.get("do_sample"):
                raise UserError("a task asks for sampling, but evaluation is greedy. Drop it.")
            until = options.get("until") or []
            stops = [until] if isinstance(until, str) else until
            stated = next((options[name] for name in _LIMITS if options.get(name)), None)
            if (most := stated or min(_NEW_TOKENS, self._length // 2)) >= self._length:
                raise UserError(
                    f"a task asks for {most:,} new tokens, which leave its question nothing of "
                    f"--seq-length {self._length:,}. Lower its max_gen_toks."
                )
            contexts = (self._encode(request.args[0])[most - self._length :] for request in alike)
            prompts = [self._writer.prompt(ids, 0, most) for ids in contexts]
            for text, *_ in self._writer.write(prompts, stops):
                answers.append(min((text.partition(s)[0] for s in stops), key=len, default=text))
        return answers

    def _span(self, context: str, continuation: str) -> Span:
        """Spaces that end the context belong to the continuation's first token."""
        known, whole = self._encode(context.rstrip()), self._encode(context + continuation)
        ids = [*(known or [self._start]), *whole[len(known) :]][-self._length - 1 :]
        return Span(ids, min(len(whole) - len(known), len(ids) - 1))


def find_tasks(names: Sequence[str], folder: Path | None) -> tuple[TaskManager, list[str]]:
    """A name may also be a task's YAML file."""
    tasks = [name for each in names for name in each.split(",") if name]
    for defaults in False, True:  # listing the harness's own takes many seconds
        manager = TaskManager(include_path=folder and str(folder), include_defaults=defaults)
        if not (
            unknown := [n for n in tasks if n not in manager.all_tasks and not Path(n).is_file()]
        ):
            return manager, tasks
    raise UserError(f"there is no task {unknown[0]}. Give its YAML file, or --include-path.")


def run_tasks(model: HarnessModel, config: EvaluateConfig) -> tuple[JSON, str]:
    """The results by task, and as a table."""
    manager, tasks = find_tasks(config.tasks, config.include_path)
    try:
        results = lm_eval.simple_evaluate(
            model,
            tasks=tasks,
            num_fewshot=config.num_fewshot,
            limit=config.limit,
            task_manager=manager,
            log_samples=False,
        )
    except (ValueError, KeyError, yaml.YAMLError) as error:
        raise UserError(f"the harness cannot run these tasks: {error}") from None
    return results["results"], make_table(results)
