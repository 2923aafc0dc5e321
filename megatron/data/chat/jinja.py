"""Runs a chat template as transformers does, in Jinja's sandbox and for a limited time."""

import datetime
import json
import operator
import time
from collections.abc import Mapping
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megatron.config.errors import UserError
from megatron.data.files import JSON

_LONGEST_SOURCE = 1 << 20
#: For one conversation. Real templates take under a second over a thousand messages.
_MOST_SECONDS = 10
_LARGEST_PRODUCT, _HIGHEST_POWER = 1 << 24, 64
_DEADLINE = "megatron_deadline"


class TemplateFault(UserError):
    """The template is of no use for any conversation."""


class TemplateRefuses(UserError):
    """The template cannot show this conversation, though it may show others."""


class JinjaTemplate:
    """A compiled chat template."""

    def __init__(self, source: str, names: Mapping[str, JSON], today: datetime.datetime) -> None:
        """`names` are the special tokens, such as `bos_token`."""
        self._names = {**names, "raise_exception": _refuse, "strftime_now": today.strftime}
        if len(source) > _LONGEST_SOURCE:
            raise UserError(
                "the chat template has over a million characters. Check that it is one."
            )
        try:
            self._template = _ENVIRONMENT.from_string(_with_deadline(_ENVIRONMENT.parse(source)))
        except Exception as error:  # Python's own compiler refuses deep nesting, in several ways.
            cause = (
                "nested too deeply" if isinstance(error, RecursionError | SyntaxError) else error
            )
            raise UserError(f"the chat template is faulty ({cause}). Fix it.") from None

    def render(self, variables: Mapping[str, JSON]) -> str:
        deadline = {_DEADLINE: time.monotonic() + _MOST_SECONDS}
        try:
            return self._template.render({**self._names, **variables, **deadline})
        except (TimeoutError, RecursionError, MemoryError):
            raise TemplateFault("the chat template does not come to an end. Fix it.") from None
        except Exception as error:  # A template is a program.
            raise TemplateRefuses(f"the chat template refuses it: {error}") from None


class _GenerationTag(Extension):
    """Accepts and ignores {% generation %}, by which a few templates mark their answers."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Any, sign: str, left: Any, right: Any) -> Any:
        sizes = (len(each) if hasattr(each, "__len__") else abs(each) for each in (left, right))
        if operator.mul(*sizes) > _LARGEST_PRODUCT or (sign == "**" and right > _HIGHEST_POWER):
            raise MemoryError
        return super().call_binop(context, sign, left, right)


def _with_deadline(tree: nodes.Template) -> nodes.Template:
    """The template with a check of the clock in each loop and macro."""
    repeats: list[Any] = list(tree.find_all((nodes.For, nodes.Macro)))
    for repeated in repeats:
        look = nodes.Filter(nodes.Name(_DEADLINE, "load"), "is_due", [], [], None, None)
        repeated.body.insert(0, nodes.ExprStmt(look, lineno=repeated.lineno))
    return tree.set_environment(_ENVIRONMENT)  # type: ignore[return-value]


def _is_due(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError


def _to_json(value: JSON, ensure_ascii: bool = False, indent: int | None = None, **how: Any) -> str:
    """The `tojson` filter. Jinja's own would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **how)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


_ENVIRONMENT = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_ENVIRONMENT.filters |= {"tojson": _to_json, "is_due": _is_due}
