"""A tokenizer's chat format: its template, or else DeepSpeed-Chat's."""

import datetime
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from megatron.config.errors import UserError
from megatron.data.chat.answers import AnswerFinder
from megatron.data.chat.encoding import Encoder
from megatron.data.chat.jinja import JinjaTemplate, TemplateRefuses
from megatron.data.chat.marks import CONTENT, THOUGHT, MarkedText, marked_text
from megatron.data.chat.messages import ASSISTANT, REASONING, Conversation, Message
from megatron.data.chat.template import Template
from megatron.data.tokenizer import NullTokenizer, Tokenizer

_HUMAN_AND_ASSISTANT = r"""
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {{- message.content }}
    {%- elif message.role == 'user' %}
        {{- '\n\nHuman: ' + message.content }}
    {%- elif message.role == 'assistant' %}
        {{- '\n\nAssistant:' + (' ' + message.content if message.content else '') + eos_token }}
    {%- else %}
        {{- raise_exception('it has only the roles system, user and assistant') }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '\n\nAssistant:' }}
{%- endif %}
""".strip()
_ROLES = {"system", "developer", "user", ASSISTANT, "tool"}
#: A message's fields that need not show in the text.
_BOOKKEEPING = {"tool_calls", "tool_call_id", "id", *REASONING}


class Rendered(NamedTuple):
    """A conversation's ids, and where its answers are."""

    ids: list[int]
    #: Where the assistant's turns are, with their end tokens.
    answers: list[range]
    #: What the conversation has and the template does not show.
    left_out: frozenset[str] = frozenset()


def chat_format(tokenizer: Tokenizer, today: datetime.datetime | None = None) -> "Chat":
    """The tokenizer's chat format. `today` is for templates that state the date."""
    if isinstance(tokenizer, NullTokenizer):
        return _IdChat(tokenizer)
    return _TemplateChat(tokenizer, today or datetime.datetime.now())


class Chat(ABC):
    """A chat format, which turns conversations and prompts into token ids."""

    #: The format's name in the start-up summary.
    name: str
    #: The format in Jinja, for transformers. It is empty for NullTokenizer.
    template: str = ""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        #: The id that ends a conversation's last answer.
        self.end_token = tokenizer.eod
        #: All the ids that can end an answer.
        self.stop_tokens = frozenset([tokenizer.eod])

    @abstractmethod
    def prompt(self, conversation: Conversation | Sequence[Message]) -> list[int]:
        """The ids of a conversation, up to where the assistant's next turn starts."""

    @abstractmethod
    def render(self, conversation: Conversation) -> Rendered: ...

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids of a text without a template, starting with one BOS if the tokenizer has it."""

    def ended(self, text: str) -> list[int]:
        """The ids of a text without a template, ending in exactly one end token."""
        if (ids := self.encode(text.rstrip())) and ids[-1] in self.stop_tokens and text.strip():
            return ids
        return [*(self.encode(text) if text[-1:].isspace() else ids), self.tokenizer.eod]

    @abstractmethod
    def answered(self, prompt: str, answer: str) -> Rendered:
        """A prompt and its answer without a template. The prompt's ids are as in generation."""

    def _joined(self, before: list[int], after: list[int]) -> Rendered:
        before = before or [self.tokenizer.eod]  # Something must predict the first token.
        return Rendered(before + after, [range(len(before), len(before) + len(after))])


class _IdChat(Chat):
    """NullTokenizer's format: the turns in a row, and the end id after each answer."""

    name = "ids, with the end id after each answer"

    def prompt(self, conversation: Conversation | Sequence[Message]) -> list[int]:
        messages = _whole(conversation).messages
        return self.render(Conversation([*messages, Message(ASSISTANT, "")])).ids[:-1]

    def render(self, conversation: Conversation) -> Rendered:
        ids: list[int] = []
        answers = []
        for message in conversation.messages:
            if message.role not in ("system", "user", ASSISTANT) or message.calls:
                raise TemplateRefuses("ids have no tools, and only system, user and assistant")
            if message.role != ASSISTANT:
                ids += self.encode(message.text)
                continue
            ids, (answer,), _ = self._joined(ids, self.ended(message.text))
            answers.append(answer)
        fields = (name for each in conversation.messages for name in each.fields)
        return Rendered(ids, answers, frozenset([*fields, *["tools"] * bool(conversation.tools)]))

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def answered(self, prompt: str, answer: str) -> Rendered:
        return self._joined(self.encode(prompt), self.ended(answer))


class _Parts(NamedTuple):
    template: Template
    finder: AnswerFinder
    #: The tokens with which a user, system or tool could forge a turn.
    guarded: set[str]


class _TemplateChat(Chat):
    def __init__(self, tokenizer: Tokenizer, today: datetime.datetime) -> None:
        super().__init__(tokenizer)
        self._sources = _named_templates(tokenizer)
        self._encoder = Encoder(tokenizer, "".join(self._sources.values()))
        self.name = "the tokenizer's chat template"
        if not self._sources:
            first = tokenizer.decode(self._encoder.first)
            self._sources = {
                "default": f"{{{{- {first!r} }}}}" * bool(first) + _HUMAN_AND_ASSISTANT
            }
            self.name = "Human: and Assistant:, since the tokenizer has no chat template"
        self.template = self._sources["default"]
        names = {k: v for k, v in tokenizer.settings.items() if k.endswith("_token")}
        self._names = {"eos_token": tokenizer.decode([tokenizer.eod])} | names
        self._today, self._parts = today, cache(self._parts_of)
        finder, ids = self._parts("default").finder, self._encoder.control_ids
        self.end_token = ids.get(finder.last_end, tokenizer.eod)
        self.stop_tokens |= {ids[each] for each in finder.stop_tokens()}

    def prompt(self, conversation: Conversation | Sequence[Message]) -> list[int]:
        conversation = _whole(conversation)
        template, _, guarded = self._parts_for(conversation)
        marked = marked_text(template, conversation, is_open=True)
        return self._encoder.locate(marked.text, [], marked.context(), guarded)[0]

    def render(self, conversation: Conversation) -> Rendered:
        template, finder, guarded = self._parts_for(conversation)
        messages = [self._without_end(each) for each in conversation.messages]
        conversation = conversation._replace(messages=messages)
        marked = marked_text(template, conversation, is_open=False)
        spans, context = list(finder.spans(messages, marked)), marked.context()
        _require_apart(spans, context)
        places = [place for span in spans for place in (span.start, span.stop)]
        ids, found = self._encoder.locate(marked.text, places, context, guarded)
        answers = list(map(range, found[::2], found[1::2]))
        if answers and messages[-1].role == ASSISTANT and not finder.last_end:
            # Without an end token, the model would never learn to stop.
            ids[answers[-1].stop :] = [self.tokenizer.eod]
            answers[-1] = range(answers[-1].start, len(ids))
        return Rendered(ids, answers, frozenset(_left_out(template, conversation, marked)))

    def encode(self, text: str) -> list[int]:
        ids, first = self._encoder.encode(text), self._encoder.first
        return ids if ids[: len(first)] == first else first + ids

    def answered(self, prompt: str, answer: str) -> Rendered:
        before, whole = self.encode(prompt), self.ended(prompt + answer)
        if whole[: len(before)] != before or len(whole) == len(before):
            return self._joined(before, self.ended(answer)[len(self._encoder.first) :])
        return self._joined(before, whole[len(before) :])

    def _without_end(self, message: Message) -> Message:
        """The message without an end token that its text spells, which would be doubled."""
        if message.role == ASSISTANT:
            for token in map(self.tokenizer.decode, ([each] for each in self.stop_tokens)):
                if message.text.rstrip().endswith(token):
                    return message._replace(content=message.text.rstrip().removesuffix(token))
        return message

    def _parts_for(self, conversation: Conversation) -> _Parts:
        has_own = conversation.tools is not None and "tool_use" in self._sources
        parts = self._parts(name := "tool_use" if has_own else "default")
        # Many templates would write any role, so a misspelt assistant would go untrained.
        for role in {each.role for each in conversation.messages} - _ROLES:
            if f"'{role}'" not in self._sources[name].replace('"', "'"):
                raise TemplateRefuses(f"the chat format has no role {role!r:.40}")
        if conversation.tools:
            tools = json.dumps(conversation.tools, ensure_ascii=False)
            if spelt := parts.guarded.intersection(self._encoder.control.findall(tools)):
                raise TemplateRefuses(f"a tool's schema spells the control token {min(spelt)}")
        return parts

    def _parts_of(self, name: str) -> _Parts:
        template = Template(JinjaTemplate(self._sources[name], self._names, self._today))
        finder = AnswerFinder(template, self._encoder.control)
        return _Parts(template, finder, self._encoder.special | finder.turn_tokens())


def _whole(conversation: Conversation | Sequence[Message]) -> Conversation:
    return conversation if isinstance(conversation, Conversation) else Conversation(conversation)


def _named_templates(tokenizer: Tokenizer) -> dict[str, str]:
    match tokenizer.settings.get("chat_template"):
        case None | "":
            return {}
        case str(source):
            return {"default": source}
        case list(named) if all(isinstance(each, dict) for each in named):
            sources = {each.get("name"): each.get("template") for each in named}
            if "default" in sources and all(isinstance(each, str) for each in sources.values()):
                return sources
    raise UserError("the tokenizer has no default chat template. Name one with --chat-template.")


def _require_apart(answers: list[range], context: list[range]) -> None:
    """Refuse answers that overlap another turn: no user's, system's or tool's text has loss."""
    reached = 0
    for span in sorted(filter(None, answers + context), key=lambda each: each.start):
        if span.start < reached:
            raise TemplateRefuses("the chat template puts another turn inside an answer")
        reached = span.stop


def _left_out(template: Template, conversation: Conversation, marked: MarkedText) -> Iterator[str]:
    if conversation.tools and template.text(conversation._replace(tools=None)) == marked.text:
        yield "tools"
    for number, message in enumerate(conversation.messages):
        if message.reasoning.strip() and marked.place(number, THOUGHT) is None:
            yield "reasoning"
        if message.calls and message.text.strip() and marked.place(number, CONTENT) is None:
            yield "text beside a tool call"
        thought, closed, _ = message.text.rpartition("</think>")
        if closed and thought.removeprefix("<think>").strip() not in marked.text:
            yield "reasoning"
        for name, value in message.fields.items():
            if name not in _BOOKKEEPING and value and isinstance(value, str | list | dict):
                yield from [name] * (str(value) not in marked.text)
