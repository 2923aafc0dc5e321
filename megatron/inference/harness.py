"""Our models as a model of lm-evaluation-harness. Every rank runs the same tasks."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lm_eval
import yaml
from jinja2 import TemplateError
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table

from megatron.config.errors import UserError
from megatron.config.evaluation import EvaluateConfig
from megatron.data.files import JSON
from megatron.inference.defaults import lacking
from megatron.inference.harness_tokenizer import harness_tokenizer
from megatron.inference.scoring import Score, Scorer, Span, windows
from megatron.inference.text import Writer

_NEW_TOKENS = 256


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Gives the figures that the harness's `hf` back end gives for the model's export."""

    tokenizer_name = "megatron3d"

    def __init__(self, scorer: Scorer, writer: Writer, length: int, chats: bool = False) -> None:
        super().__init__()
        self._scorer, self._writer, self._length = scorer, writer, length
        self.tokenizer = harness_tokenizer(writer.tokenizer, chats)
        self._prefix = self.tokenizer.decode([self.prefix_token_id])

    @property
    def eot_token_id(self) -> int:
        return self._writer.tokenizer.eod

    @property
    def prefix_token_id(self) -> int:
        first = self.tokenizer.bos_token_id
        return self.eot_token_id if first is None else first

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix)
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(self, chat_history: JSON, add_generation_prompt: bool = True) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                chat_history,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
            )
        except TemplateError as error:
            others = [turn for turn in chat_history if turn["role"] != "system"]
            if others != chat_history:
                # The harness, too, tries again without a system turn.
                return self.apply_chat_template(others, add_generation_prompt)
            raise UserError(f"the chat template refuses a task ({error}). Drop --chat.") from None

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[Score]:
        spans = [self._span(context, continuation) for _, context, continuation in requests]
        by_length = sorted(range(len(spans)), key=lambda place: -len(spans[place].ids))
        scores = self._scorer.scores(spans[place] for place in by_length)
        return [score for _, score in sorted(zip(by_length, scores, strict=True))]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        texts = ([self.prefix_token_id, *self.tok_encode(each.args[0])] for each in requests)
        of_texts = [list(windows(ids, self._length, self._length)) for ids in texts]
        scores = self._scorer.scores(itertools.chain.from_iterable(of_texts))
        return [sum(next(scores).log_probability for _ in spans) for spans in of_texts]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return [
            answer
            for options, alike in itertools.groupby(requests, lambda request: request.args[1])
            for answer in self._generate([request.args[0] for request in alike], options)
        ]

    def _generate(self, contexts: list[str], stated: JSON) -> list[str]:
        usual = _NEW_TOKENS if self._length > _NEW_TOKENS else self._length // 2
        options = normalize_gen_kwargs(stated, usual)
        if unmet := ["sampling"] * bool(options["do_sample"]) + lacking(options):
            raise UserError(f"a task asks for {unmet[0]}, but evaluation is greedy. Drop it.")
        if (most := options["max_gen_toks"]) >= self._length:
            raise UserError(
                f"a task asks for {most:,} new tokens, which leave its question nothing of "
                f"--seq-length {self._length:,}. Lower its max_gen_toks."
            )
        writer, generator = self._writer, self._writer.generator
        if penalty := options.get("repetition_penalty"):
            sampling = dataclasses.replace(generator.sampling, repetition_penalty=penalty)
            generator = dataclasses.replace(generator, sampling=sampling)
            writer = dataclasses.replace(writer, generator=generator)
        rows = [self.tok_encode(context)[most - self._length :] for context in contexts]
        if longest := options.get("max_length"):  # It counts the question too.
            prompts = [writer.prompt(ids, 0, max(1, longest - len(ids))) for ids in rows]
        else:
            prompts = [writer.prompt(ids, 0, most) for ids in rows]
        stops = [stop for stop in options["until"] if stop is not None]
        samples = writer.write(prompts, stops)
        texts = (self.tokenizer.decode(each.ids, skip_special_tokens=True) for each in samples)
        return [postprocess_generated_text(text, stops, None) for text in texts]

    def _span(self, context: list[int], continuation: list[int]) -> Span:
        """A context is cut on the left to fit."""
        ids = [*(context or [self.prefix_token_id]), *continuation][-self._length - 1 :]
        return Span(ids, min(len(continuation), len(ids) - 1))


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
            apply_chat_template=config.chat,
            fewshot_as_multiturn=config.chat,
            system_instruction=config.system,
            log_samples=False,
        )
    except (ValueError, KeyError, yaml.YAMLError) as error:
        raise UserError(f"the harness cannot run these tasks: {error}") from None
    return results["results"], make_table(results)
