"""Megatron-LM's patterns over the layers: a number, or a list such as `([1]*3+[0])*8`."""

import ast
from collections.abc import Sequence

from megatron.config.errors import UserError

_LONGEST_TEXT, MOST_LAYERS = 40_000, 10_000


def windowed_layers(text: str | None, layers: int) -> tuple[bool, ...]:
    """Reads --window-attn-skip-freq."""
    return (
        (True,) * layers if text is None else _marks("--window-attn-skip-freq", text, layers, False)
    )


def unrotated_layers(text: str | None, layers: int) -> tuple[bool, ...]:
    """Reads --no-rope-freq, which is off at 0."""
    return (
        (False,) * layers if text in (None, "0") else _marks("--no-rope-freq", text, layers, True)
    )


def expert_layers(text: str | None, layers: int) -> tuple[bool, ...]:
    """Reads --moe-layer-freq, whose number counts the layers from 0."""
    return (True,) * layers if text is None else _marks("--moe-layer-freq", text, layers, True, 0)


def spelt_expert_layers(marks: Sequence[bool]) -> str | None:
    return None if all(marks) else _listed(marks)


def spelt_windows(windows: Sequence[int | None]) -> dict[str, str | None]:
    """The flags that give the layers these windows, which are all of one size."""
    if not (size := next(filter(None, windows), None)):
        return {"window_size": None, "window_attn_skip_freq": None}
    pattern = spelt_pattern([each is not None for each in windows], False)
    return {"window_size": f"{size - 1},0", "window_attn_skip_freq": pattern}


def spelt_pattern(marks: Sequence[bool], nth: bool) -> str | None:
    """The shortest text for these marks, where a number N gives every Nth layer the mark `nth`."""
    if nth not in marks:
        return None
    period = marks.index(nth) + 1
    if tuple(marks) == _every(period, len(marks), nth):
        return str(period)
    return _listed(marks)


def _listed(marks: Sequence[bool]) -> str:
    return f"[{','.join(str(int(each)) for each in marks)}]"


def _marks(flag: str, text: str, layers: int, nth: bool, first: int = 1) -> tuple[bool, ...]:
    """A mark for each layer. The text is parsed, and never run."""
    try:
        pattern = _value(ast.parse(text.strip()[:_LONGEST_TEXT], mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pattern = 0
    is_list = isinstance(pattern, list) and len(pattern) == layers and set(pattern) <= {0, 1}
    if len(text) > _LONGEST_TEXT or not (is_list or (isinstance(pattern, int) and pattern > 0)):
        raise UserError(
            f"{flag} is {text[:80]!r}. Write a number above 0, or a list with a 0 or 1 for each of "
            f"the {layers} layers, such as [1,1,0]*4."
        )
    if isinstance(pattern, int):
        return _every(pattern, layers, nth, first)
    return tuple(map(bool, pattern))


def _every(period: int, layers: int, nth: bool, first: int = 1) -> tuple[bool, ...]:
    return tuple((number % period == 0) == nth for number in range(first, first + layers))


def _value(node: ast.expr) -> int | list[int]:
    match node:
        case ast.Constant(int(number)) if number <= MOST_LAYERS:
            return number
        case ast.List(items):
            return [int(_value(item)) for item in items]  # type: ignore[arg-type]
        case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
            a, b = _value(left), _value(right)
            size_a, size_b = (each if isinstance(each, int) else len(each) for each in (a, b))
            adds = isinstance(operator, ast.Add)
            if (size_a + size_b if adds else size_a * size_b) <= MOST_LAYERS:
                return a + b if adds else a * b  # type: ignore[operator]
    raise ValueError
