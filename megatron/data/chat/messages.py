"""The turns of a conversation."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from megatron.data.files import JSON

ASSISTANT = "assistant"
#: The names under which records and templates have an answer's reasoning.
REASONING = "reasoning_content", "thinking", "reasoning"

_NOTHING: Mapping[str, JSON] = MappingProxyType({})


class Message(NamedTuple):
    role: str
    #: A text, or the texts of its parts.
    content: str | tuple[str, ...]
    #: Whatever else a template may read, such as `tool_calls`.
    fields: Mapping[str, JSON] = _NOTHING
    #: Of an answer: whether it carries loss, or is only context.
    is_trained: bool = True

    @property
    def text(self) -> str:
        return "".join(self.content)

    @property
    def reasoning(self) -> str:
        return next((self.fields[name] for name in REASONING if name in self.fields), "")

    @property
    def calls(self) -> Sequence[JSON]:
        """Each is like {"function": {"name": ..., "arguments": ...}}."""
        return self.fields.get("tool_calls", ())


class Conversation(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[JSON] | None = None
    #: For the template, such as `enable_thinking`.
    variables: Mapping[str, JSON] = _NOTHING
