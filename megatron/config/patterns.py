"""Megatron-LM's patterns over the layers: a number, or a list such as `([1]*3+[0])*8`."""

import ast

from megatron.config.errors import UserError

_LONGEST_TEXT, _MOST_LAYERS = 40_000, 10_000


def layer_pattern(flag: str, text: str, layers: int) -> int | list[int]:
    """The number, or a 0 or 1 for each layer. The text is parsed, and never run."""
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
    return pattern


def _value(node: ast.expr) -> int | list[int]:
    match node:
        case ast.Constant(int(number)) if number <= _MOST_LAYERS:
            return number
        case ast.List(items):
            return [int(_value(item)) for item in items]  # type: ignore[arg-type]
        case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
            a, b = _value(left), _value(right)
            size_a, size_b = (each if isinstance(each, int) else len(each) for each in (a, b))
            adds = isinstance(operator, ast.Add)
            if (size_a + size_b if adds else size_a * size_b) <= _MOST_LAYERS:
                return a + b if adds else a * b  # type: ignore[operator]
    raise ValueError
