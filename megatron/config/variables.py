"""Reads the environment variables that launchers set."""

from collections.abc import Mapping

from megatron.config.errors import UserError

_MOST_DIGITS = 18


def text(environ: Mapping[str, str], name: str) -> str:
    if not (value := environ.get(name, "").strip()):
        raise UserError(f"the variable {name} is empty or unset. Pass on what the launcher sets.")
    return value


def number(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    """A variable's value as a whole number. Without a default, it must be set."""
    if name not in environ and default is not None:
        return default
    value = text(environ, name)
    if not value.isdecimal() or len(value) > _MOST_DIGITS:
        raise UserError(f"the variable {name} is {value!r}. Set it to a whole number, or unset it.")
    return int(value)
