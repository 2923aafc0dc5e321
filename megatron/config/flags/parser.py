"""Turns a Config class into command-line flags, and a command line into that Config."""

import argparse
import dataclasses
import difflib
import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from megatron.config.errors import UserError
from megatron.config.fields import Config, Flag, choices, flag_name, without_none
from megatron.config.flags.legacy import Refuse

C = TypeVar("C", bound=Config)


class FlagParser(argparse.ArgumentParser):
    """A parser whose result holds only the flags that were typed."""

    def __init__(
        self,
        command: str,
        config: type[Config],
        *,
        allow_abbrev: bool = False,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`defaults` are what --help shows, where the command replaces those of its fields."""
        self._shown_defaults = defaults or {}
        super().__init__(
            prog=f"megatron {command}",
            usage="%(prog)s [FLAGS]",
            description=inspect.getdoc(config),
            allow_abbrev=allow_abbrev,
            argument_default=argparse.SUPPRESS,
        )
        self.add_config(config)

    def add_config(self, config: type[Config], shown: Mapping[str, str] | None = None) -> None:
        """Flags that it has already are passed over.

        With `shown`, --help lists only those, each with the help given there unless it is empty.
        """
        self._add_fields(config, self, shown)

    def given(self, argv: Sequence[str]) -> dict[str, Any]:
        """The typed flags' values, by field name."""
        if "\r" in argv:
            self.error(
                "the script has Windows line ends, which cut the command short. Run dos2unix on it."
            )
        namespace, leftovers = self.parse_known_args([word.removesuffix("\r") for word in argv])
        if leftovers:
            self.error(self._explain_unknown(leftovers))
        return {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in vars(namespace).items()
        }

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def _add_fields(
        self,
        config: type[Config],
        section: argparse._ActionsContainer,
        shown: Mapping[str, str] | None,
    ) -> None:
        for field in dataclasses.fields(config):
            if inner := _section(field):
                title = (inspect.getdoc(inner) or field.name).splitlines()[0].rstrip(".")
                self._add_fields(inner, self.add_argument_group(title), shown)
            elif (declared := field.metadata["flag"]).positional:
                section.add_argument(field.name, **_argument(field, declared, field.default))
                self.usage = f"%(prog)s {field.name.upper()} [FLAGS]"
            elif flag_name(field.name) not in self._option_string_actions:
                names = flag_name(field.name), *declared.aliases
                if shown and shown.get(field.name):
                    declared = dataclasses.replace(declared, help=shown[field.name])
                options = _argument(
                    field, declared, self._shown_defaults.get(field.name, field.default)
                )
                if shown is not None and field.name not in shown:
                    options["help"] = argparse.SUPPRESS
                section.add_argument(*names, dest=field.name, **options)

    def _explain_unknown(self, words: Sequence[str]) -> str:
        names = [word.partition("=")[0] for word in words if re.match(r"--|-[a-zA-Z]", word)]
        if not names:
            return f"{words[0]!r} belongs to no flag. Remove it, or quote a value that has spaces."
        known = [n for n, does in self._option_string_actions.items() if type(does) is not Refuse]
        lines = []
        for name in dict.fromkeys(names):
            nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.75)
            fix = f"Did you mean {nearest[0]}?" if nearest else f"See `{self.prog} --help`."
            lines.append(f"there is no flag {name}. {fix}")
        return "\n".join(lines)


def parse_flags(
    command: str, config: type[C], argv: Sequence[str], *, allow_abbrev: bool = False
) -> C:
    return build_config(config, FlagParser(command, config, allow_abbrev=allow_abbrev).given(argv))


def build_config(config: type[C], given: Mapping[str, Any]) -> C:
    """Make a Config, sections included, from one flat mapping of field names."""
    if missing := [flag_name(name) for name in _required(config) if name not in given]:
        raise UserError(f"add the required {', '.join(missing)}.")
    values = {}
    for field in dataclasses.fields(config):
        if inner := _section(field):
            values[field.name] = build_config(inner, given)
        elif field.name in given:
            values[field.name] = given[field.name]
    return config(**values)


def field_names(config: type[Config]) -> list[str]:
    """The names of a Config's fields, with those of its sections."""
    of_fields = (
        field_names(s) if (s := _section(f)) else [f.name] for f in dataclasses.fields(config)
    )
    return [name for names in of_fields for name in names]


def _required(config: type[Config]) -> list[str]:
    names = []
    for field in dataclasses.fields(config):
        if inner := _section(field):
            names += _required(inner)
        elif field.default is MISSING:
            names.append(field.name)
    return names


def _section(field: dataclasses.Field[Any]) -> type[Config] | None:
    return None if "flag" in field.metadata else typing.cast(type[Config], field.type)


def _argument(field: dataclasses.Field[Any], declared: Flag, default: Any) -> dict[str, Any]:
    kind = without_none(field.type)
    text = declared.help.replace("%", "%%")
    if declared.takes_word:
        return {"nargs": "?", "const": True, "type": _affirmative, "metavar": "true", "help": text}
    if kind is bool:
        return {"action": "store_true", "help": text}
    if default is MISSING:
        text += " (required)"
    elif default not in (None, (), ""):
        shown = " ".join(default) if isinstance(default, tuple) else default
        text += f" (default: {shown})"
    options: dict[str, Any] = {"help": text}
    if declared.accumulates:
        options["action"] = "extend"
    if declared.bare is not None:
        options |= {
            "nargs": "?",
            "const": declared.bare,
            "help": f"{text} (alone: {declared.bare})",
        }
    if typing.get_origin(kind) is tuple:
        parts = typing.get_args(kind)
        kind, options["nargs"] = parts[0], "+" if parts[-1] is ... else len(parts)
    if allowed := choices(kind):
        return options | {"type": _choice(allowed), "metavar": "|".join(map(str, allowed))}
    metavar = declared.metavar or {int: "N", float: "X", str: "TEXT"}.get(kind, "PATH")
    return options | {"type": _path if kind is Path else kind, "metavar": metavar}


def _choice(allowed: Sequence[Any]) -> Callable[[str], Any]:
    """Reads a choice in any letter case. What is no choice is left for the Config to refuse."""
    by_spelling = {str(choice).lower(): choice for choice in allowed}
    return lambda text: by_spelling.get(text.lower(), text)


def _path(text: str) -> Path:
    if not text.strip():
        raise argparse.ArgumentTypeError("the path is empty. Is a variable in your script unset?")
    return Path(text)


def _affirmative(word: str) -> bool:
    if word.lower() in ("", "0", "false", "no", "off"):
        raise argparse.ArgumentTypeError(
            f"{word!r} is ambiguous, since Megatron reads any word here as true. "
            "Write true, or drop the flag."
        )
    return True
