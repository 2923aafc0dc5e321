"""Turns a Config class into command-line flags, and a command line into that Config."""

import argparse
import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING
from pathlib import Path
from typing import Any, TypeVar

from megatron.config.errors import MOST_PROBLEMS, Problems, UserError, collecting
from megatron.config.fields import Config, Flag, choices, flag_name, section_of, without_none
from megatron.config.flags.building import build_config, config_problems
from megatron.config.flags.spelling import intended
from megatron.config.flags.words import Typed, own_words, split_flags

C = TypeVar("C", bound=Config)


@dataclasses.dataclass
class Reading:
    """The values of some flags by field name, and what is wrong with those flags."""

    given: dict[str, Any] = dataclasses.field(default_factory=dict)
    problems: list[str] = dataclasses.field(default_factory=list)
    #: The fields that the user tried to give, in vain. Their absence is no second mistake.
    doubtful: set[str] = dataclasses.field(default_factory=set)

    def overlay(self, other: "Reading") -> None:
        self.given |= other.given
        self.problems += other.problems
        self.doubtful |= other.doubtful


class FlagParser(argparse.ArgumentParser):
    """A parser whose result holds only the flags that were typed.

    argparse keeps the declarations and prints --help. It would stop reading at the first mistake,
    so the reading is ours.
    """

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
        self._configs: list[type[Config]] = []
        self.add_config(config)

    def add_config(
        self, config: type[Config], shown: Mapping[str, str] | None = None, title: str = ""
    ) -> None:
        """Flags that it has already are passed over.

        With `shown`, --help lists only those, each with the help given there unless it is empty.
        """
        self._configs.append(config)
        self._add_fields(config, self.add_argument_group(title) if title else self, shown)

    def given(self, argv: Sequence[str]) -> dict[str, Any]:
        """The typed flags' values, by field name. One error lists all that is wrong with them."""
        flags = [self._written_out(each) for each in split_flags(argv)]
        if any(each.name in ("-h", "--help") for each in flags):
            self.print_help()
            sys.exit()
        reading = self._read(flags)
        if reading.problems:
            raise Problems(*reading.problems, *self._further_problems(reading))
        return reading.given

    def _written_out(self, flag: Typed) -> Typed:
        if not (self.allow_abbrev and flag.name) or flag.name in self._option_string_actions:
            return flag
        known = self._option_string_actions.items()
        names = {action.dest: name for name, action in known if name.startswith(flag.name)}
        if len(names) > 1:
            raise UserError(f"{flag.name} could be {' or '.join(names.values())}. Write it out.")
        return Typed(next(iter(names.values()), flag.name), flag.words)

    def _read(self, flags: Sequence[Typed]) -> Reading:
        reading = Reading()
        for flag in flags:
            if len(reading.problems) > MOST_PROBLEMS:
                break
            with collecting(reading.problems):
                strays = self._read_flag(flag, reading) if flag.name else flag.words
                for action in self._get_positional_actions():
                    if strays and action.nargs == "+":
                        more = (_value(action, action.dest.upper(), word) for word in strays)
                        reading.given[action.dest] = *reading.given.get(action.dest, ()), *more
                        strays = ()
                    elif strays and action.dest not in reading.given:
                        reading.given[action.dest] = _value(action, action.dest.upper(), strays[0])
                        strays = strays[1:]
                self._refuse_strays(flag, strays)
        return reading

    def _read_flag(self, flag: Typed, reading: Reading) -> Sequence[str]:
        """Returns the words that follow its values."""
        if not (action := self._option_string_actions.get(flag.name)):
            meant = self._suggestion(flag.name)
            if meant in self._option_string_actions:
                reading.doubtful.add(self._option_string_actions[meant].dest)
            if flag.words:  # One of them may be the command's argument.
                reading.doubtful.update(each.dest for each in self._get_positional_actions())
            fix = f"Did you mean {meant}?" if meant else f"See `{self.prog} --help`."
            raise UserError(f"there is no flag {flag.name}. {fix}")
        try:
            words = own_words(flag, 1 if action.nargs is None else action.nargs)
            values = tuple(_value(action, flag.name, word) for word in words)
        except UserError:
            reading.doubtful.add(action.dest)
            raise
        if isinstance(action, argparse._ExtendAction):
            reading.given[action.dest] = reading.given.get(action.dest, ()) + values
        elif action.nargs in (None, 0, "?"):
            reading.given[action.dest] = values[0] if values else action.const
        else:
            reading.given[action.dest] = values
        return flag.words[len(words) :]

    def _refuse_strays(self, flag: Typed, strays: Sequence[str]) -> None:
        if strays:
            place = f", after {flag.name}," if flag.name else ""
            raise UserError(
                f"{strays[0]!r}{place} belongs to no flag. Remove it, or quote a value that has "
                "spaces."
            )

    def _suggestion(self, name: str, others: Collection[str] = ()) -> str | None:
        return intended(name, [*self._option_string_actions, *others])

    def _further_problems(self, reading: Reading) -> list[str]:
        """What building the settings would find in the flags that could be read."""
        return config_problems(self._configs[0], reading.given, reading.doubtful)

    def _add_fields(
        self,
        config: type[Config],
        section: argparse._ActionsContainer,
        shown: Mapping[str, str] | None,
    ) -> None:
        for field in dataclasses.fields(config):
            if inner := section_of(field):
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


def parse_flags(
    command: str, config: type[C], argv: Sequence[str], *, allow_abbrev: bool = False
) -> C:
    return build_config(config, FlagParser(command, config, allow_abbrev=allow_abbrev).given(argv))


def _value(action: argparse.Action, name: str, word: str) -> Any:
    assert callable(action.type)
    try:
        return action.type(word)
    except argparse.ArgumentTypeError as error:
        raise UserError(f"{name}: {error}") from None
    except ValueError:
        wanted = "a whole number" if action.type is int else "a number"
        raise UserError(f"{name} is {word!r}, but must be {wanted}.") from None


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
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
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
