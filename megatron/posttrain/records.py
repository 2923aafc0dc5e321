"""What each step makes of a JSON record."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from megatron.data.chat import ASSISTANT, Chat, Conversation, Message, Rendered
from megatron.data.files import JSON
from megatron.data.text.documents import BadRecordError
from megatron.posttrain.rows import Codes, coded, has_targets

Record = dict[str, JSON]

_MOST_MESSAGES = 1000
_SYNONYMS = {"human": "user", "gpt": ASSISTANT, "bot": ASSISTANT}


@dataclass(frozen=True)
class Form(ABC):
    """Its fields say all that the codes depend on, beside the file and the tokenizer."""

    #: How many documents make one example.
    documents: ClassVar[int] = 1
    #: Of a document.
    longest: int

    @abstractmethod
    def encode(self, record: Record, chat: Chat, notes: Counter[str]) -> list[Codes]:
        """Any number of examples. `notes` counts what was cut or dropped."""


@dataclass(frozen=True)
class Conversations(Form):
    trains_on_prompts: bool = False

    def encode(self, record: Record, chat: Chat, notes: Counter[str]) -> list[Codes]:
        if record.get("messages") is not None:
            ids, answers, _ = chat.render(Conversation(_messages(record, "messages")))
        elif record.get("chosen") is not None:
            ids, answers, _ = _answered(record, "chosen", chat)
        elif record.get("text") is not None:
            ids = [*chat.tokenizer.encode(_text(record, "text")), chat.tokenizer.eod]
            # Each part starts with the last token of the one before, so all are predicted.
            parts = (ids[n : n + self.longest] for n in range(0, len(ids) - 1, self.longest - 1))
            return [coded(part, [range(len(part))]) for part in parts]
        else:
            raise _lacks(record, '"messages", "prompt" with "chosen", or "text"')
        ids = ids[: answers[-1].stop] if answers else ids
        codes = coded(ids[: self.longest], [range(len(ids))] if self.trains_on_prompts else answers)
        if not has_targets(codes):
            notes["dropped, with no answer within --seq-length"] += 1
            return []
        notes["cut to --seq-length"] += len(ids) > self.longest
        return [codes]


@dataclass(frozen=True)
class Pairs(Form):
    documents = 2

    def encode(self, record: Record, chat: Chat, notes: Counter[str]) -> list[Codes]:
        both = [_answered(record, key, chat)[:2] for key in ("chosen", "rejected")]
        pair = [coded(ids[: min(self.longest, spans[-1].stop)], spans[-1:]) for ids, spans in both]
        if np.array_equal(pair[0], pair[1]) or not all(map(has_targets, pair)):
            notes["dropped, with answers that do not differ within --seq-length"] += 1
            return []
        notes["cut to --seq-length"] += any(len(ids) > self.longest for ids, _ in both)
        return pair


@dataclass(frozen=True)
class Prompts(Form):
    """All of a prompt counts as a target, which tells its length."""

    def encode(self, record: Record, chat: Chat, notes: Counter[str]) -> list[Codes]:
        if any(isinstance(record.get(key), list) for key in ("messages", "prompt", "chosen")):
            ids = chat.prompt(_question(record))
        elif record.get("prompt") is not None:
            ids = chat.tokenizer.encode(_text(record, "prompt")) or [chat.tokenizer.eod]
        else:
            raise _lacks(record, '"prompt" or "messages"')
        if len(ids) > self.longest:
            notes["dropped, as longer than --max-prompt-seq-len"] += 1
            return []
        return [coded(ids, [range(len(ids))])]


def _answered(record: Record, key: str, chat: Chat) -> Rendered:
    """Texts stand as they are. Lists of messages go through the chat format."""
    if record.get(key) is None:
        raise _lacks(record, f'"{key}"')
    prompt, answer = record.get("prompt"), record[key]
    if not isinstance(prompt, list) and not isinstance(answer, list):
        return chat.answered("" if prompt is None else _text(record, "prompt"), _text(record, key))
    return chat.render(Conversation(_conversation(record, key)))


def _conversation(record: Record, key: str) -> list[Message]:
    """The prompt and one of its answers, which may repeat the prompt."""
    turns = _turns(record, key, ASSISTANT)
    if turns[-1].role != ASSISTANT:
        raise BadRecordError("no answer", f"{key!r} must end with the assistant's turn")
    prompt = [] if record.get("prompt") is None else _turns(record, "prompt", "user")
    has_question = isinstance(record.get("prompt"), str) and turns[0].role != ASSISTANT
    return turns if has_question or turns[: len(prompt)] == prompt else prompt + turns


def _question(record: Record) -> list[Message]:
    """All that SFT and the reward model have before the last answer."""
    if record.get("messages") is not None:
        turns = _messages(record, "messages")
    elif record.get("chosen") is not None:
        turns = _conversation(record, "chosen")
    else:
        turns = _messages(record, "prompt")
    return turns[:-1] if turns[-1].role == ASSISTANT else turns


def _turns(record: Record, key: str, role_of_a_text: str) -> list[Message]:
    if isinstance(record[key], list):
        return _messages(record, key)
    return [Message(role_of_a_text, _text(record, key))]


def _messages(record: Record, key: str) -> list[Message]:
    turns, shape = record[key], f'{key!r} must be a list of {{"role": ..., "content": ...}}'
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise BadRecordError("not messages", shape)
    if len(turns) > _MOST_MESSAGES:
        raise BadRecordError("too many messages", f"at most {_MOST_MESSAGES} are read")
    turns = list(map(lowered, turns))
    roles = (_text(turn, "role").strip().lower() for turn in turns)
    return [
        Message(_SYNONYMS.get(r, r), _text(t, "content")) for r, t in zip(roles, turns, strict=True)
    ]


def lowered(record: Record) -> Record:
    """Keys are read in any letter case. One in lower case wins."""
    return {key.lower(): value for key, value in record.items()} | record


def _text(record: Record, key: str) -> str:
    if key not in record:
        raise _lacks(record, f'"{key}"')
    if not isinstance(text := record[key], str):
        raise BadRecordError(
            "not text", f"{key!r} is {'null' if text is None else type(text).__name__}"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecordError("lone surrogate", f"character {error.start + 1} of {key!r}") from None
    return text


def _lacks(record: Record, wanted: str) -> BadRecordError:
    return BadRecordError(
        "missing key", f"it needs {wanted}, and has {', '.join(record) or 'none':.200}"
    )
