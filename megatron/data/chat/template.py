"""Hands conversations to a chat template, in the shapes that it reads."""

import contextlib
import json
from collections.abc import Sequence
from functools import cached_property

from megatron.config.errors import UserError
from megatron.data.chat.jinja import JinjaTemplate, TemplateRefuses
from megatron.data.chat.messages import ASSISTANT, Conversation, Message
from megatron.data.files import JSON

# Probe messages, whose rendering shows how a template behaves. No template has their words.
QUESTION, SEQUEL = Message("user", "Qwuestion"), Message("user", "Sqequel")
ANSWER, LAST_ANSWER = Message(ASSISTANT, "Aznswer"), Message(ASSISTANT, "Lzast")
VALUE = "Vzalue"
_FUNCTION = {"name": "fzunction", "arguments": {"key": VALUE}}
_CALL_ID = "123456789"
CALL = Message(
    ASSISTANT, "", {"tool_calls": [{"id": _CALL_ID, "type": "function", "function": _FUNCTION}]}
)
RESULT = Message("tool", "Rzesult", {"name": _FUNCTION["name"], "tool_call_id": _CALL_ID})
_EMPTY_CONTENTS: tuple[JSON, ...] = "", None, []


class Template:
    """A chat template that is given each message in the form that it can read.

    Some read content only as a string, and others only in parts. Some take a call's arguments as an
    object, and others as JSON text. Rendering the probe messages tells which.
    """

    def __init__(self, jinja: JinjaTemplate) -> None:
        self._jinja = jinja
        self._reads_strings, self._reads_parts = (
            QUESTION.text in text and "'type'" not in text
            for text in (
                self._try([{"role": "user", "content": content}])
                for content in (QUESTION.text, _parts([QUESTION.text]))
            )
        )
        if not (self._reads_strings or self._reads_parts):
            try:
                self.text(Conversation([QUESTION]))
            except TemplateRefuses as error:
                raise UserError(f"for a plain question, {error}. Fix the template.") from None
            raise UserError("the chat template does not show a user's message. Fix it.")

    def text(self, conversation: Conversation, is_open: bool = False) -> str:
        """The conversation's text. With `is_open`, it goes on to where the next answer starts."""
        messages, tools, variables = conversation
        turns = list(map(self._turn, messages))
        return self._jinja.render({**variables, **_variables(turns, tools, is_open)})

    def sample(self, *messages: Message, is_open: bool = False) -> str:
        """The text of some probe messages, or nothing if the template refuses them."""
        with contextlib.suppress(TemplateRefuses):
            return self.text(Conversation(messages), is_open)
        return ""

    def _turn(self, message: Message) -> dict[str, JSON]:
        is_text = isinstance(message.content, str)
        as_parts = not self._reads_strings if is_text else self._reads_parts
        texts = [message.text] if is_text else message.content
        content = _parts(texts) if as_parts else message.text
        turn = {**message.fields, "role": message.role, "content": content}
        if reasoning := message.reasoning:
            turn |= {"reasoning_content": reasoning, "thinking": reasoning}
        if message.calls:
            empty, takes_object, takes_text = self._call_forms
            turn["tool_calls"] = [_call(each, takes_object, takes_text) for each in message.calls]
            turn["content"] = content if message.text else empty
        return turn

    @cached_property
    def _call_forms(self) -> tuple[JSON, bool, bool]:
        """The content beside a call that has none, and which forms of arguments it shows."""
        question = self._turn(QUESTION)
        for empty in _EMPTY_CONTENTS:
            calls = (_call(CALL.calls[0], as_object, not as_object) for as_object in (True, False))
            of_object, of_text = (
                self._try([question, {"role": ASSISTANT, "content": empty, "tool_calls": [call]}])
                for call in calls
            )
            shown = VALUE in of_object, json.dumps(_FUNCTION["arguments"]) in of_text
            if any(shown):
                return empty, *shown
        return "", True, True

    def _try(self, turns: list[dict[str, JSON]]) -> str:
        with contextlib.suppress(TemplateRefuses):
            return self._jinja.render(_variables(turns, None, False))
        return ""


def _variables(turns: list[JSON], tools: JSON, is_open: bool) -> dict[str, JSON]:
    return {"messages": turns, "tools": tools, "documents": None, "add_generation_prompt": is_open}


def _parts(texts: Sequence[str]) -> list[JSON]:
    return [{"type": "text", "text": text} for text in texts]


def _call(call: JSON, takes_object: bool, takes_text: bool) -> JSON:
    arguments = call["function"].get("arguments", {})
    if isinstance(arguments, str) and not takes_text:
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise TemplateRefuses("a tool call's arguments are not JSON") from None
    elif not isinstance(arguments, str) and not takes_object:
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
