"""A command line as a list of flags, each with the words that follow it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from megatron.config.errors import UserError

#: Negative numbers and texts with spaces are values, even after a dash.
_FLAG = re.compile(r"(--?[^\W\d][^\s=]*)(?:=(.*))?", re.DOTALL)


class Typed(NamedTuple):
    """A flag as the user wrote it. Words that come before any flag have the name ""."""

    name: str
    words: Sequence[str] = ()

    def __str__(self) -> str:
        return " ".join([self.name, *self.words])


def split_flags(argv: Sequence[str]) -> list[Typed]:
    if "\r" in argv:
        raise UserError(
            "the script has Windows line ends, which cut the command short. Run dos2unix on it."
        )
    words: list[str] = []
    flags = [Typed("", words)]
    for word in (word.removesuffix("\r") for word in argv):
        if match := _FLAG.fullmatch(word):
            words = [] if match[2] is None else [match[2]]
            flags.append(Typed(match[1], words))
        else:
            words.append(word)
    return flags


def own_words(flag: Typed, count: int | str) -> Sequence[str]:
    """The words that are a flag's values. `count` is a number, or argparse's ?, + or *."""
    bounds: dict[int | str, tuple[int, int | None]] = {"?": (0, 1), "+": (1, None), "*": (0, None)}
    least, most = bounds.get(count) or (int(count), int(count))
    if len(flag.words) < least:
        wanted = "a value" if least == 1 else f"{least} values"
        raise UserError(f"{flag.name} needs {wanted}. Is a variable in your script unset?")
    return flag.words[:most]
