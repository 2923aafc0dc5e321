"""What a record says, whichever of the usual shapes it has."""

import hashlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from megatron.config.records import COLUMNS, IGNORED
from megatron.data.chat import ASSISTANT, Conversation, Message
from megatron.data.files import JSON
from megatron.data.text.documents import BadRecordError
from megatron.posttrain.turns import Fields, is_on, lowered, parsed, read_messages, text_of

_DEEPEST = 100
#: Opens an answer in Anthropic's pairs, whose two texts each repeat the prompt.
_ASSISTANT_MARK = "\n\nAssistant:"


class Texts(NamedTuple):
    """A prompt and its answers, which stand as they are."""

    prompt: str
    answers: list[str]


class Chats(NamedTuple):
    """One conversation for each answer. They go through the chat format."""

    conversations: list[Conversation]
    #: How many messages at the start of each are the prompt.
    shared: int


class Record:
    """It keeps track of the fields that have been read."""

    def __init__(self, fields: Fields, columns: Mapping[str, str]) -> None:
        """`columns` gives the meaning of fields that have other names than the usual ones."""
        given = lowered(fields)
        self._fields = {name: value for name, value in given.items() if name not in columns}
        self._fields |= {columns[name]: given[name] for name in columns.keys() & given.keys()}
        self._fields.pop(IGNORED, None)
        self._used: set[str] = set()
        texts = (text for name in self._fields for text in self._texts_of(name))
        #: It depends on the record's texts alone, and deals the record to a split.
        self.digest = hashlib.blake2b(b"\0".join(sorted(texts)), digest_size=8).digest()

    def has(self, meaning: str) -> bool:
        return self._name(meaning) is not None

    def unused(self) -> list[str]:
        """The fields with text that nothing has read."""
        return [n for n in self._fields if n not in self._used and any(_texts(self._fields[n]))]

    def is_excluded(self) -> bool:
        """Whether it calls its own answer a bad one, as KTO's records do, or gives it no weight."""
        label, weight = self._fields.get("label"), self._fields.get("weight", 1)
        return label is False or not is_on(weight, "weight")

    def text(self) -> str:
        return text_of(self._take("text"), "text")

    def is_whole_chat(self) -> bool:
        """Whether `messages` is more than the prompt of an answer that stands beside it."""
        if not self.has("messages"):
            return False
        return not (self.has("chosen") or self.has("completion")) or self._ends_in_answer()

    def chat(self) -> Conversation:
        return self._conversation(self._messages("messages"))

    def answered(self, *meanings: str) -> Texts | Chats:
        """The prompt, with the answer of each of these fields. Answers may repeat the prompt."""
        if missing := [meaning for meaning in meanings if not self.has(meaning)]:
            raise self.lacks(f'"{missing[0]}"')
        answers, prompt = [self._take(meaning) for meaning in meanings], self._prompt()
        if not isinstance(prompt, list) and not any(isinstance(each, list) for each in answers):
            texts = list(map(text_of, answers, meanings))
            if prompt is None:
                return self._implicit(texts)
            if not self._has_chat_fields():
                return Texts(prompt, texts)
        wholes = [self._joined(prompt, *each) for each in zip(answers, meanings, strict=True)]
        self._note_lost_turns(wholes)
        starts = [*wholes, prompt if isinstance(prompt, list) else []][:2]
        shared = min(len(_common_start(starts)), *(len(each) - 1 for each in wholes))
        conversations = list(map(self._conversation, wholes))
        return Chats(conversations, shared + len(conversations[0].messages) - len(wholes[0]))

    def question(self) -> str | Conversation:
        """All that training on its answers would have before the last one."""
        answer = next(filter(self.has, ("chosen", "completion")), None)
        if self.is_whole_chat():
            conversation = self.chat()
        elif answer:
            if isinstance(found := self.answered(answer), Texts):
                return found.prompt
            conversation = found.conversations[0]
        elif (prompt := self._prompt()) is None:
            raise self.lacks('"prompt" or "messages"')
        elif isinstance(prompt, str) and not self._has_chat_fields():
            return prompt
        else:
            conversation = self._conversation(_as_turns(prompt, "user"))
        messages = conversation.messages
        return conversation._replace(messages=messages[: -1 if _is_answered(messages) else None])

    def lacks(self, wanted: str) -> BadRecordError:
        names = ", ".join(map(repr, self._fields)) or "none"
        return BadRecordError(
            "missing key", f"it needs {wanted}, and has {names:.200}; --columns maps other names"
        )

    def _prompt(self) -> str | list[Message] | None:
        if self.has("messages") and not self._ends_in_answer():
            return self._messages("messages")
        if self.has("prompt"):
            prompt = self._take("prompt")
            is_list = isinstance(prompt, list)
            return read_messages(prompt, "prompt") if is_list else text_of(prompt, "prompt")
        parts = [text_of(self._take(n), n) for n in ("instruction", "input") if self.has(n)]
        if parts:
            return [Message("user", "\n\n".join(filter(str.strip, parts)))]
        return self._messages("messages")[:-1] if self.has("messages") else None

    def _joined(self, prompt: str | list[Message] | None, answer: JSON, name: str) -> list[Message]:
        turns = _as_turns(
            read_messages(answer, name) if isinstance(answer, list) else text_of(answer, name),
            ASSISTANT,
        )
        if not _is_answered(turns):
            raise BadRecordError("no answer", f"{name!r} must end with the assistant's turn")
        before = _as_turns(prompt or [], "user")
        if turns[0].role == ASSISTANT:
            if not before:
                self._require_no_other_text()
            return before + turns
        # The answer has a question of its own. Any turns of the prompt that it lacks come first.
        own = {turn.text.strip() for turn in turns}
        repeats = isinstance(prompt, str) or all(turn.text.strip() in own for turn in before[-1:])
        return turns if repeats else before + turns

    def _note_lost_turns(self, conversations: list[list[Message]]) -> None:
        """A prompt that the answers' own questions have replaced is not used."""
        kept = {turn.text.strip() for turns in conversations for turn in turns}
        for name in self._used & {self._name("messages"), self._name("prompt")}:
            value = self._fields[name]
            turns = _as_turns(
                value if isinstance(value, str) else read_messages(value, name), "user"
            )
            if any(turn.text.strip() not in kept for turn in turns):
                self._used.remove(name)

    def _implicit(self, texts: list[str]) -> Texts:
        """The prompt is what the texts start with. It ends before a word, or before an answer."""
        both = [*texts, self._fields["rejected"]] if self._is_text("rejected") else texts
        shared = _common_start(both)
        if _ASSISTANT_MARK in shared:
            length = shared.rindex(_ASSISTANT_MARK) + len(_ASSISTANT_MARK)
        else:
            self._require_no_other_text()
            length = max(shared.rfind(" "), shared.rfind("\n") + 1, 0) if len(both) > 1 else 0
        return Texts(shared[:length], [text[length:] for text in texts])

    def _require_no_other_text(self) -> None:
        if others := [name for name in self.unused() if name != "rejected"]:
            raise BadRecordError(
                "no prompt",
                f"if that is {others[0]!r}, add --columns instruction={others[0]}, "
                f"and else --columns {IGNORED}={others[0]}",
            )

    def _conversation(self, messages: list[Message]) -> Conversation:
        """With the fields that stand beside the messages."""
        start = 1 if messages and messages[0].role == "system" else 0
        messages = [*messages[:start], *self._history(), *messages[start:]]
        if self.has("system") and not start and (system := text_of(self._take("system"), "system")):
            messages.insert(0, Message("system", system))
        tools = parsed(self._take("tools") or None, "tools") or None
        if not (tools is None or (isinstance(tools, list) and all(map(_is_object, tools)))):
            raise BadRecordError("not tools", "'tools' must be a list of JSON schemas")
        variables = parsed(self._take("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not _is_object(variables):
            raise BadRecordError("not an object", "'chat_template_kwargs' must be one")
        return Conversation(messages, tools, variables)

    def _history(self) -> Iterator[Message]:
        """Alpaca's earlier rounds."""
        rounds = self._take("history") or []
        if not (isinstance(rounds, list) and all(_is_pair(each) for each in rounds)):
            raise BadRecordError("not a history", "'history' must be a list of [question, answer]")
        for question, answer in rounds:
            yield Message("user", text_of(question, "history"))
            yield Message(ASSISTANT, text_of(answer, "history"))

    def _has_chat_fields(self) -> bool:
        names = filter(None, map(self._name, ("system", "tools", "history")))
        return any(self._fields[name] for name in names)

    def _ends_in_answer(self) -> bool:
        name = self._name("messages") or ""
        return _is_answered(read_messages(self._fields[name], name))

    def _is_text(self, name: str) -> bool:
        return name not in self._used and isinstance(self._fields.get(name), str)

    def _messages(self, meaning: str) -> list[Message]:
        return read_messages(self._take(meaning), self._name(meaning) or meaning)

    def _take(self, meaning: str) -> JSON:
        name = self._name(meaning)
        self._used.add(name or "")
        return self._fields[name] if name else None

    def _name(self, meaning: str) -> str | None:
        return next((name for name in (meaning, *COLUMNS[meaning]) if name in self._fields), None)

    def _texts_of(self, name: str) -> list[bytes]:
        """Only those of known fields, so that a row's number or source does not move it."""
        if not any(name == meaning or name in others for meaning, others in COLUMNS.items()):
            return []
        try:
            return [text.encode().lower() for text in _texts(self._fields[name]) if text]
        except UnicodeEncodeError:
            raise BadRecordError("lone surrogate", f"in {name!r}") from None


def _texts(value: JSON, depth: int = 0) -> Iterator[str]:
    if depth > _DEEPEST:
        raise BadRecordError("nested too deeply", f"at most {_DEEPEST} levels are read")
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each, depth + 1)


def _common_start(sequences: Sequence[Any]) -> Any:
    first, *others = sequences
    lengths = (sum(1 for _ in takewhile(bool, map(operator.eq, first, other))) for other in others)
    return first[: min(lengths, default=len(first))]


def _as_turns(turns: str | list[Message], role: str) -> list[Message]:
    return [Message(role, turns)] if isinstance(turns, str) else turns


def _is_answered(messages: Sequence[Message]) -> bool:
    return bool(messages) and messages[-1].role == ASSISTANT


def _is_object(value: JSON) -> bool:
    return isinstance(value, dict)


def _is_pair(value: JSON) -> bool:
    return isinstance(value, list) and len(value) == 2
