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
    """One turn of a conversation."""

    role: str
    #: A text, or the texts of its parts.
    content: str | tuple[str, ...]
    #: Whatever else a template may read, such as `tool_calls`.
    fields: Mapping[str, JSON] = _NOTHING
    #: Whether an answer carries loss, or is only context.
    is_trained: bool = True

    @property
    def text(self) -> str:
        return "".join(self.content)

    @property
    def reasoning(self) -> str:
        return next((self.fields[name] for name in REASONING if name in self.fields), "")

    @property
    def calls(self) -> Sequence[JSON]:
        """The tool calls, each like {"function": {"name": ..., "arguments": ...}}."""
        return self.fields.get("tool_calls", ())


class Conversation(NamedTuple):
    """Messages, with the tools on offer."""

    messages: Sequence[Message]
    tools: Sequence[JSON] | None = None
    #: More variables for the template, such as `enable_thinking`.
    variables: Mapping[str, JSON] = _NOTHING
