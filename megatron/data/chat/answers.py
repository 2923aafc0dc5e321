"""Which characters of a conversation's text a model would have written.

An answer starts where the template's generation prompt ends, and lasts through the first end token
after its last piece. Both are learned once, from what the template makes of a few samples.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megatron.data.chat.jinja import TemplateRefuses
from megatron.data.chat.marks import CONTENT, START, THOUGHT, MarkedText, call_mark
from megatron.data.chat.messages import ASSISTANT, Message
from megatron.data.chat.template import (
    ANSWER,
    CALL,
    LAST_ANSWER,
    QUESTION,
    RESULT,
    SEQUEL,
    VALUE,
    Template,
)

_THINKING = ANSWER._replace(fields={"reasoning_content": "Tzhought"})
_TWO_CALLS = CALL._replace(fields={"tool_calls": 2 * list(CALL.calls)})


class _Opening(NamedTuple):
    """What lies between a turn of context and the answer to it."""

    #: The text that precedes every answer.
    header: str
    #: The words that a generation prompt may add to the header, such as `<think>`.
    prefill: list[str]


class AnswerFinder:
    """Finds the answers in the texts that one chat template writes."""

    def __init__(self, template: Template, control: re.Pattern[str]) -> None:
        """`control` matches the tokens that give a chat its structure."""
        self._template, self._control = template, control
        self._word = re.compile(rf"{control.pattern}|\w+|[\s\S]")
        self._openings = {
            "user": self._opening([QUESTION]),
            "tool": self._opening([QUESTION, CALL, RESULT]),
        }
        # A template that ignores `add_generation_prompt` may open a next turn after every one.
        self._always_opens = template.sample(QUESTION) == template.sample(QUESTION, is_open=True)
        #: The tokens that end an earlier answer, the last one, and one with calls.
        self.end, self.last_end = self._ends()
        self.call_end = self._call_end()

    def stop_tokens(self) -> set[str]:
        """The tokens that stop generation: end tokens that never stand within an answer."""
        sample = self._template.sample
        inside = _between(sample(QUESTION, _THINKING), _THINKING.reasoning, ANSWER.text)
        inside += _between(sample(QUESTION, _TWO_CALLS), VALUE, VALUE)
        return {each for each in (self.end, self.last_end, self.call_end) if each not in inside}

    def turn_tokens(self) -> set[str]:
        """The control tokens that open or end a turn."""
        sample = self._template.sample(QUESTION, ANSWER, SEQUEL, LAST_ANSWER)
        headers = (opening.header for opening in self._openings.values() if opening)
        between = _between(sample, ANSWER.text, SEQUEL.text), next(headers, "")
        return set(self._control.findall("".join(between)))

    def spans(self, messages: Sequence[Message], marked: MarkedText) -> Iterator[range]:
        """The characters of each answer. Raises TemplateRefuses where one is uncertain."""
        starts = (marked.place(n, START) for n, m in enumerate(messages) if m.role != "system")
        limits = iter([*filter(None, starts), len(marked.text)])
        limit = cursor = 0
        for number, message in enumerate(messages):
            if message.role != ASSISTANT:
                if message.role != "system":
                    cursor = marked.place(number, CONTENT) or cursor
                continue
            while limit <= cursor and limit < len(marked.text):
                limit = next(limits)
            pieces = _pieces(message, number, marked)
            before = messages[number - 1].role if number else "system"
            start = self._start(marked.text, before, cursor, pieces, limit)
            anchor = max((each.stop for each in pieces), default=start)
            if not cursor <= start <= anchor <= limit:
                raise _uncertain("moves an answer")
            cursor = self._end(marked.text, message, anchor, limit)
            yield range(start, cursor)

    def _start(self, text: str, before: str, cursor: int, pieces: list[range], limit: int) -> int:
        first = min((each.start for each in pieces), default=limit)
        if before == ASSISTANT:
            return cursor
        if before == "system":
            return first
        opening = self._openings.get(before) or self._openings["user"]
        if not opening or (start := text.find(opening.header, cursor, limit)) < 0:
            raise _uncertain("opens an answer in an unusual way")
        start += len(opening.header)
        for word in opening.prefill:
            if not text.startswith(word, start):
                break
            start += len(word)
        return min(start, first)

    def _end(self, text: str, message: Message, anchor: int, limit: int) -> int:
        ends = set(filter(None, (self.end, self.last_end, self.call_end * bool(message.calls))))
        if any(end in json.dumps(message.calls, ensure_ascii=False) for end in ends):
            raise TemplateRefuses("a tool call spells the token that ends a turn")
        found = [(at, end) for end in ends if (at := text.find(end, anchor, limit)) >= 0]
        if found:
            at, end = min(found)
            return at + len(end)
        if limit == len(text):
            return max(anchor, len(text.rstrip()))
        if ends or message.calls:
            raise _uncertain("ends an answer in an unusual way")
        return anchor

    def _opening(self, context: list[Message]) -> _Opening | None:
        sample, last = self._template.sample, context[-1].text
        prompt = sample(*context, is_open=True)
        if last not in prompt:
            return None
        words = self._word.findall(_between(prompt, last))
        # White space and quotes round the context's content depend on that content.
        words = list(itertools.dropwhile(lambda word: word.isspace() or word == '"', words))
        shared = len(words)
        for rest in [ANSWER], [_THINKING], [ANSWER, SEQUEL, LAST_ANSWER]:
            if ANSWER.text in (text := sample(*context, *rest)):
                gap = _between(text, last, ANSWER.text).lstrip().removeprefix('"').lstrip()
                shared = min(shared, len(self._common("".join(words), gap)))
        return _Opening("".join(words[:shared]), words[shared:])

    def _ends(self) -> tuple[str, str]:
        sample = self._template.sample
        last = _between(sample(QUESTION, ANSWER), ANSWER.text)
        earlier = _between(sample(QUESTION, ANSWER, SEQUEL, LAST_ANSWER), ANSWER.text, SEQUEL.text)
        shared = self._control.findall("".join(self._common(last, earlier)))
        if shared and not self._always_opens:
            return shared[-1], shared[-1]
        return self._first_token(earlier), self._first_token(last)

    def _call_end(self) -> str:
        sample = self._template.sample
        last = _between(sample(QUESTION, CALL), VALUE)
        earlier = _between(sample(QUESTION, CALL, RESULT, ANSWER), VALUE, RESULT.text)
        common = "".join(self._common(last, earlier))
        shared = self._control.findall(common)
        if not self.last_end:  # As for text, the token that opens the next turn ends this one.
            return self._first_token(earlier[len(common) :])
        return shared[-1] if shared and self.end not in earlier else self.end

    def _common(self, first: str, second: str) -> list[str]:
        pairs = zip(self._word.findall(first), self._word.findall(second), strict=False)
        return [word for word, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]

    def _first_token(self, text: str) -> str:
        return match[0] if (match := self._control.search(text)) else ""


def _pieces(message: Message, number: int, marked: MarkedText) -> list[range]:
    """The spans of an answer's reasoning, content and call names. A span may be only its end."""
    texts = {THOUGHT: message.reasoning.strip(), CONTENT: message.text.strip()}
    texts |= {call_mark(n): call["function"]["name"] for n, call in enumerate(message.calls)}
    pieces = []
    for mark, text in texts.items():
        if (end := marked.place(number, mark)) is not None:
            pieces.append(range(end - len(text) * marked.text.endswith(text, 0, end), end))
        elif mark not in (THOUGHT, CONTENT):
            raise TemplateRefuses(
                "the chat template cannot show a tool call; --chat-template names another"
            )
        elif mark == CONTENT and text and not message.calls:
            raise TemplateRefuses("the chat template leaves out an answer")
    return pieces


def _between(text: str, first: str, second: str | None = None) -> str:
    """What follows `first`, up to any `second`. Empty if one of them is missing."""
    rest = text.partition(first)[2]
    return rest if second is None else rest.partition(second)[0] * (second in rest)


def _uncertain(how: str) -> TemplateRefuses:
    return TemplateRefuses(f"the chat template {how}, so its tokens cannot be told for certain")
