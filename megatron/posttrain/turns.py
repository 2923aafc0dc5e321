"""Reads a record's messages, in OpenAI's shape or in ShareGPT's."""

import json

from megatron.data.chat import ASSISTANT, Message
from megatron.data.chat.messages import REASONING
from megatron.data.files import JSON
from megatron.data.text.documents import BadRecordError

Object = dict[str, JSON]

_MOST_MESSAGES = 10_000
_ROLES = {"human": "user"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), ASSISTANT)
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool")
#: The names under which a turn says whether it carries loss.
_WEIGHTS = "weight", "train", "training", "loss"
_SWITCHES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


def read_messages(turns: JSON, name: str) -> list[Message]:
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        shape = '{"role": ..., "content": ...}'
        raise BadRecordError("not messages", f"{name!r} must be a list of {shape}")
    if len(turns) > _MOST_MESSAGES:
        raise BadRecordError("too many messages", f"at most {_MOST_MESSAGES:,} are read")
    return [_message(lowered(turn)) for turn in turns]


def lowered(fields: Object) -> Object:
    """The fields with lower-case keys and without nulls. Of equal keys, the lower-case wins."""
    given = {key: value for key, value in fields.items() if value is not None}
    return {key.strip().lower(): given[key] for key in sorted(given, key=str.islower)}


def text_of(value: JSON, name: str) -> str:
    if not isinstance(value, str):
        kind = "missing or null" if value is None else f"of type {type(value).__name__}"
        raise BadRecordError("not text", f"{name!r} is {kind}")
    return value


def is_on(value: JSON, name: str) -> bool:
    if (switch := _SWITCHES.get(str(value).strip().lower())) is None:
        raise BadRecordError("not 0 or 1", f"{name!r} is {value!r:.40}, and loss has no weights")
    return switch


def parsed(value: JSON, name: str) -> JSON:
    """A value, parsed if it is JSON text, as nested values in tables often are."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadRecordError("invalid JSON", f"the text of {name!r} must be JSON") from None


def _message(turn: Object) -> Message:
    role = text_of(turn.pop("role", None) or turn.pop("from", None), "role").strip().lower()
    content = turn.pop("content") if "content" in turn else turn.pop("value", None)
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if role == "function_call":
        role, content, calls = ASSISTANT, None, content
    role = _ROLES.get(role, role)
    if role == "tool" and not (content is None or isinstance(content, str) or _are_parts(content)):
        content = json.dumps(content, ensure_ascii=False)
    if calls and (calls := parsed(calls, "tool_calls")):
        turn["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    thoughts = [text_of(turn.pop(name), name) for name in REASONING if name in turn]
    if any(thoughts):
        turn["reasoning_content"] = next(filter(None, thoughts))
    if role != ASSISTANT and (calls or any(thoughts)):
        raise BadRecordError("not an answer", f"a turn of the {role!r} has calls or reasoning")
    weights = [(turn.pop(name), name) for name in _WEIGHTS if name in turn]
    is_trained = role != ASSISTANT or all(is_on(*each) for each in weights)
    return Message(role, _content(content or "" if calls else content), turn, is_trained)


def _are_parts(content: JSON) -> bool:
    return isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content)


def _content(content: JSON) -> str | tuple[str, ...]:
    if not isinstance(content, list):
        return text_of(content, "content")
    parts = [lowered(part) if isinstance(part, dict) else {"text": part} for part in content]
    if other := next((p["type"] for p in parts if p.get("type", "text") != "text"), None):
        raise BadRecordError("not text", f"a part of the content has the type {other!r:.40}")
    return tuple(text_of(part.get("text"), "text") for part in parts) or ""


def _call(call: JSON) -> Object:
    """A tool call as templates read it: {"type": "function", "function": {"name": ...}}."""
    call = lowered(call) if isinstance(call, dict) else {}
    if "function" not in call:
        call = {"function": call} | ({"id": call.pop("id")} if "id" in call else {})
    function = call["function"] if isinstance(call["function"], dict) else {}
    if not (isinstance(function.get("name"), str) and function["name"]):
        raise BadRecordError("not a tool call", 'each needs {"function": {"name": ...}}')
    return {"type": "function"} | call
