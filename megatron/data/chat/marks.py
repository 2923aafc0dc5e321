"""Where a conversation's messages stand in its text.

The template is run a second time, with a mark on each piece of each message. If that gives the same
text but for the marks, their places are certain, whatever the messages themselves spell.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from megatron.data.chat.jinja import TemplateRefuses
from megatron.data.chat.messages import ASSISTANT, REASONING, Conversation, Message
from megatron.data.chat.template import Template

#: The marks: where a context turn's content starts, where any ends, and where reasoning ends.
START, CONTENT, THOUGHT = "start", "content", "thought"


def call_mark(number: int) -> str:
    """The mark after the function's name in an answer's tool call."""
    return f"call{number}"


class MarkedText(NamedTuple):
    """A conversation's text, and where each mark stood in it."""

    text: str
    #: Offsets by (message number, mark). A template may repeat a piece, or leave it out.
    places: Mapping[tuple[int, str], list[int]]

    def place(self, number: int, mark: str) -> int | None:
        return next(iter(self.places.get((number, mark), ())), None)

    def context(self) -> list[range]:
        """The characters that come from the turns of users, systems and tools."""
        return [
            range(start, end)
            for (number, mark), starts in self.places.items()
            if mark == START
            for start, end in zip(starts, self.places.get((number, CONTENT), ()), strict=False)
        ]


def marked_text(template: Template, conversation: Conversation, is_open: bool) -> MarkedText:
    """Render a conversation and find its marks. Refuses one of which a context turn is lost."""
    text, stem = template.text(conversation, is_open), "QXZ"
    while stem in text:
        stem = f"QX{stem[1:]}"

    def attempt(is_marked: Callable[[Message], bool]) -> MarkedText:
        messages = [
            _marked(each, f"{stem}{number}{{}}{stem}".format) if is_marked(each) else each
            for number, each in enumerate(conversation.messages)
        ]
        return _read(template.text(conversation._replace(messages=messages), is_open), stem)

    found = attempt(lambda _: True)
    for number, message in enumerate(conversation.messages):
        if message.role != ASSISTANT and message.text and found.place(number, CONTENT) is None:
            raise TemplateRefuses(f"the chat template leaves out a turn of the {message.role!r}")
    if found.text != text:  # Some templates take switches out of the system's text.
        found = attempt(lambda message: message.role != "system")
    if found.text != text:
        raise TemplateRefuses(
            "the chat template rewrites a turn, so the turns cannot be told apart"
        )
    return found


def _marked(message: Message, mark: Callable[[str], str]) -> Message:
    """The message with marks, which go inside any white space that a template may strip."""
    is_text = isinstance(message.content, str)
    texts, fields = [message.text] if is_text else list(message.content), dict(message.fields)
    if message.role != ASSISTANT or texts[-1].strip():
        texts[-1] = _ending(texts[-1], mark(CONTENT))
    if message.role != ASSISTANT:
        indent = len(texts[0]) - len(texts[0].lstrip())
        texts[0] = texts[0][:indent] + mark(START) + texts[0][indent:]
    if message.reasoning.strip():
        thought = _ending(message.reasoning, mark(THOUGHT))
        fields |= dict.fromkeys(fields.keys() & REASONING, thought)
    if message.calls:
        fields["tool_calls"] = [
            call | {"function": call["function"] | {"name": call["function"]["name"] + mark(name)}}
            for name, call in ((call_mark(n), each) for n, each in enumerate(message.calls))
        ]
    return message._replace(content=texts[0] if is_text else tuple(texts), fields=fields)


def _ending(text: str, mark: str) -> str:
    end = len(text.rstrip())
    return text[:end] + mark + text[end:]


def _read(marked: str, stem: str) -> MarkedText:
    first, *rest = re.split(rf"{stem}(\d+)([a-z]+\d*){stem}", marked)
    places, length = defaultdict(list), len(first)
    for number, mark, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        places[int(number), mark].append(length)
        length += len(following)
    return MarkedText(first + "".join(rest[2::3]), places)
