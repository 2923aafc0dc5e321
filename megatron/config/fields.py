"""A setting is declared once, as a dataclass field: its type, default, limits and help."""

import dataclasses
import math
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass
from typing import Any, Literal

from megatron.config.errors import Problems, UserError


@dataclass(frozen=True)
class Flag:
    """What a field's annotation and default do not already say about its flag."""

    help: str
    aliases: tuple[str, ...] = ()
    metavar: str | tuple[str, ...] | None = None
    #: The switch may be followed by a word, as in Megatron's `--eval-only true`.
    takes_word: bool = False
    #: What the flag means without a value, if it may stand alone.
    bare: Any = None
    #: Repeating the flag adds to its values and does not replace them.
    accumulates: bool = False
    #: The value is given alone, without the flag's name.
    positional: bool = False
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None


def flag(help: str, default: Any = MISSING, **details: Any) -> Any:
    """Declare a field `some_name` as the flag `--some-name`. Without a default it is required."""
    return dataclasses.field(default=default, metadata={"flag": Flag(help, **details)})


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def without_none(annotation: Any) -> Any:
    """An annotation without its `| None`."""
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        return next(part for part in typing.get_args(annotation) if part is not type(None))
    return annotation


def choices(annotation: Any) -> tuple[Any, ...]:
    annotation = without_none(annotation)
    return typing.get_args(annotation) if typing.get_origin(annotation) is Literal else ()


@dataclass(frozen=True, kw_only=True)
class Config:
    """A group of flags. A field that is itself a Config is a section of `--help`.

    Values are checked on construction, so Python callers get the errors that flags get.
    """

    def __post_init__(self) -> None:
        found = (value_problem(each, getattr(self, each.name)) for each in dataclasses.fields(self))
        if problems := [problem for problem in found if problem]:
            raise Problems(*problems)
        self.check()

    @classmethod
    def omissions(cls, flags: Mapping[str, Any]) -> list[str]:
        """What these flags fail to say, beyond the fields that are always required."""
        return []

    def check(self) -> None:
        """Refuse combinations of values that cannot work."""

    def unused_flags(self) -> list[str]:
        """The flags that were set, but that the other settings leave without effect."""
        return []

    def set_flags(self, *names: str) -> list[str]:
        return [flag_name(name) for name in names if self.is_set(name)]

    def at_most_one(self, *names: str) -> None:
        if len(given := self.set_flags(*names)) > 1:
            raise UserError(f"{' and '.join(given)} exclude each other. Keep one of them.")

    def is_set(self, name: str) -> bool:
        """Whether a field differs from its default."""
        return getattr(self, name) != self.__dataclass_fields__[name].default

    def flags(self) -> Iterator[tuple[str, Any]]:
        """Every (field name, value), those of sections included."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Config):
                yield from value.flags()
            else:
                yield field.name, value


def section_of(field: dataclasses.Field[Any]) -> type[Config] | None:
    return None if "flag" in field.metadata else typing.cast(type[Config], field.type)


def value_problem(field: dataclasses.Field[Any], value: Any) -> str | None:
    if value is None or section_of(field):
        return None
    wanted = _unmet_limit(field.metadata["flag"], choices(field.type), value)
    return wanted and f"{flag_name(field.name)} is {value}, but must be {wanted}."


def _unmet_limit(limits: Flag, allowed: tuple[Any, ...], value: Any) -> str | None:
    if allowed and value not in allowed:
        return f"one of {', '.join(map(str, allowed))}"
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if isinstance(value, int) and abs(value) >= 2**63:
        return "below 2**63"
    if limits.at_least is not None and value < limits.at_least:
        return f"at least {limits.at_least}"
    if limits.above is not None and value <= limits.above:
        return f"above {limits.above}"
    if limits.at_most is not None and value > limits.at_most:
        return f"at most {limits.at_most}"
    if limits.below is not None and value >= limits.below:
        return f"below {limits.below}"
    return None
