"""Conversations as token ids, by the tokenizer's chat template or in DeepSpeed-Chat's format."""

import datetime
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, NoReturn

from megatron.config.errors import UserError
from megatron.data.tokenizer import NullTokenizer, Tokenizer

ASSISTANT = "assistant"
_MARKS = {"system": "", "user": "\n\nHuman: ", ASSISTANT: "\n\nAssistant:"}


class Message(NamedTuple):
    role: str
    content: str


class Rendered(NamedTuple):
    ids: list[int]
    #: Where the assistant's turns are, with their end tokens.
    answers: list[range]


def chat_format(tokenizer: Tokenizer) -> "Chat":
    template = tokenizer.settings.get("chat_template")
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    return TemplateChat(tokenizer, template) if template else Chat(tokenizer)


class Chat:
    """`\\n\\nHuman: ...\\n\\nAssistant: ...`, with the end token after each answer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._is_ids = isinstance(tokenizer, NullTokenizer)

    @property
    def end_token(self) -> int:
        return self.tokenizer.eod

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Up to where the assistant's next turn starts."""
        ids, answers = self.render([*messages, Message(ASSISTANT, "")])
        return ids[: answers[-1].start]

    def render(self, messages: Sequence[Message]) -> Rendered:
        ids: list[int] = []
        text, answers = "", []
        for role, content in messages:
            if role not in _MARKS:
                raise UserError(f"the role {role!r} is none of {', '.join(_MARKS)}")
            text += " " if self._is_ids else _MARKS[role]
            if role != ASSISTANT:
                text += content
                continue
            turn = self.answered(text, f" {content}" * bool(content))
            skipped = len(self.tokenizer.encode("")) if ids else 0  # a start token
            start = len(ids) + turn.answers[0].start - skipped
            ids, text = ids + turn.ids[skipped:], ""
            answers.append(range(start, len(ids)))
        return Rendered(ids, answers)

    def answered(self, prompt: str, answer: str) -> Rendered:
        """The prompt keeps the tokens that it has alone, as it will in generation."""
        texts = prompt, f"{prompt} {answer}" if self._is_ids else prompt + answer
        before, whole = self.tokenizer.encode_batch(texts)
        if whole[: len(before)] != before:
            whole = before + self.tokenizer.encode(answer)[len(self.tokenizer.encode("")) :]
        start = [] if before else [self.tokenizer.eod]
        ids = [*start, *whole, self.tokenizer.eod]
        return Rendered(ids, [range(len(start or before), len(ids))])


class TemplateChat(Chat):
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        super().__init__(tokenizer)
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(
            value, ensure_ascii=False, **options
        )
        self._names = {
            **{name: tokenizer.settings.get(name) or "" for name in ("bos_token", "pad_token")},
            "eos_token": tokenizer.decode([tokenizer.eod]),
            "raise_exception": _refuse,
            # A fixed day, since the ids must not depend on when they are made.
            "strftime_now": datetime.date(2025, 1, 1).strftime,
        }
        # These tags mark the answers for transformers. We find those by ourselves.
        template = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", template)
        template = re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", template)
        try:
            self._template = jinja.from_string(template)
        except TemplateError as error:
            raise UserError(f"the tokenizer's chat template is faulty ({error}). Fix it.") from None

    @cached_property
    def end_token(self) -> int:
        ids, answers = self.render([Message("user", "Hello"), Message(ASSISTANT, "Hi")])
        return ids[answers[-1][-1]]

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        return self._encode(self._text(messages, is_open=True))

    def render(self, messages: Sequence[Message]) -> Rendered:
        text = self._text(messages).rstrip()
        ids, answers = self._encode(text), []
        for turn in (n for n, message in enumerate(messages) if message.role == ASSISTANT):
            through = self._encode(self._text(messages[: turn + 1]).rstrip())
            start, end = _shared(self.prompt(messages[:turn]), ids), _shared(through, ids)
            if (
                end < len(through) and through[-1] in ids[start:]
            ):  # a last turn is written otherwise
                end = ids.index(through[-1], start) + 1
            answers.append(range(start, end))
        last = messages[-1]
        if last.role == ASSISTANT and last.content.strip() and text.endswith(last.content.strip()):
            ids.append(self.tokenizer.eod)  # the template has no end token
            answers[-1] = range(answers[-1].start, len(ids))
        return Rendered(ids, answers)

    def _text(self, messages: Sequence[Message], is_open: bool = False) -> str:
        turns = [message._asdict() for message in messages]
        try:
            return self._template.render(
                messages=turns, add_generation_prompt=is_open, **self._names
            )
        except Exception as error:  # a template is a program
            raise UserError(f"the chat template refuses these messages: {error}") from None

    def _encode(self, text: str) -> list[int]:
        """A template writes its own start token."""
        return self.tokenizer.encode(text)[len(self.tokenizer.encode("")) :]


def _shared(first: list[int], second: list[int]) -> int:
    """The length of their common start."""
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _refuse(message: str) -> NoReturn:
    raise UserError(message)
