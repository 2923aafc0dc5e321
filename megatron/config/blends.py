"""Megatron's small languages for naming data: weighted prefixes, splits and groups."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Literal

from megatron.config.errors import UserError

Split = Literal["train", "valid", "test"]
SPLITS: tuple[Split, ...] = ("train", "valid", "test")
_GROUP_FORM = '"NAME: WEIGHT START:END PREFIX, WEIGHT START:END PREFIX"'
#: Text that is plain, escaped, or in either kind of quotes. A word is a row of these.
_PIECE = re.compile(r"""([^ \t\r\n'"\\]+)|\\(.)|'([^']*)'|"((?:[^"\\]++|\\.)*+)\"""", re.DOTALL)
_WORD = re.compile(rf"(?:{_PIECE.pattern})+|(?P<unclosed>[^ \t\r\n])", re.DOTALL)


@dataclass(frozen=True)
class SplitShare:
    """One of the three parts into which `--split` cuts every prefix."""

    shares: tuple[float, ...]
    split: Split

    def documents(self, count: int) -> range:
        bounds = [0]
        for share in self.shares:
            bounds.append(bounds[-1] + round(share * count))
        excess = bounds[-1] - count
        bounds[1:] = [max(bound - excess, 0) for bound in bounds[1:]]
        part = SPLITS.index(self.split)
        return range(bounds[part], bounds[part + 1])

    def interval(self) -> "Interval":
        bounds, part = [*accumulate(self.shares, initial=0.0)], SPLITS.index(self.split)
        return Interval(bounds[part], bounds[part + 1])


@dataclass(frozen=True)
class Interval:
    """A part of a prefix, in fractions of its documents."""

    start: float = 0.0
    end: float = 1.0

    def documents(self, count: int) -> range:
        return range(round(self.start * count), round(self.end * count))


@dataclass(frozen=True)
class Ingredient:
    """One dataset of a blend: its files, the part of its documents to use, and its weight."""

    prefix: Path
    portion: SplitShare | Interval
    weight: float | None = None  # None weights it by its size.


def parse_split(text: str) -> tuple[float, ...]:
    """The train, validation and test shares of `--split`, summing to one."""
    numbers = [_amount(word) for word in re.split("[,/]", text.strip(" ,"))]
    shares = [number for number in numbers if number is not None]
    train, valid, test = [*shares, 0.0, 0.0, 0.0][:3]
    total = train + valid + test
    if None in numbers or any(shares[3:]) or not 0 < total < math.inf:
        raise UserError(
            f"--split is {text!r}, but must be up to three shares, not all zero, such as 969,30,1."
        )
    return train / total, valid / total, test / total


def without_companions(words: Sequence[str]) -> list[str]:
    """Drop each .bin file's .idx and .meta.json, which a shell's `*` also matches."""
    data = {word.removesuffix(".bin") for word in words if word.endswith(".bin")}
    companions = {prefix + ending for prefix in data for ending in (".idx", ".meta.json")}
    return [word for word in words if word not in companions]


def parse_prefixes(
    flag: str, words: Sequence[str], portion: SplitShare | Interval
) -> list[Ingredient]:
    """The blend that `PREFIX...` or `WEIGHT PREFIX WEIGHT PREFIX...` names."""
    if len(words) == 1 or not any(map(_is_number, words)):
        return [Ingredient(Path(word), portion) for word in without_companions(words)]
    if len(words) % 2:
        raise UserError(
            f"{flag} has {len(words)} words, some of them weights. Give every prefix a weight "
            "(0.3 PREFIX 0.7 PREFIX), or none."
        )
    pairs = zip(words[::2], words[1::2], strict=True)
    return _valid_blend(
        flag, [Ingredient(Path(path), portion, _weight(flag, w)) for w, path in pairs]
    )


def parse_groups(flag: str, groups: Sequence[str]) -> dict[str, list[Ingredient]]:
    """The named blends of a `--*-weighted-split-paths` flag."""
    blends = {}
    for group in groups:
        head, _, body = group.strip().strip('"').partition(":")
        name = head.strip()
        entries = [entry.split() for entry in body.split(",") if entry.strip()]
        if not name or not entries or any(len(entry) != 3 for entry in entries):
            raise UserError(f"{flag} has {group!r}. Write each group in quotes, as {_GROUP_FORM}.")
        if name in blends:
            raise UserError(f"{flag} has two groups named {name}. Rename one.")
        blends[name] = _valid_blend(
            flag,
            [
                Ingredient(Path(p), _interval(flag, span), _weight(flag, w))
                for w, span, p in entries
            ],
        )
    return blends


def read_groups(flag: str, path: Path) -> dict[str, list[Ingredient]]:
    """The named blends in a file of quoted groups."""
    try:
        groups = split_words(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"{flag} {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{path}: {error}. It must be UTF-8 text: {_GROUP_FORM}.") from None
    if not groups:
        raise UserError(f"{path} is empty. Write each group in quotes, as {_GROUP_FORM}.")
    return parse_groups(str(path), groups)


def split_words(text: str) -> list[str]:
    """`shlex.split` in linear time. Its own takes minutes for a group of 50,000 prefixes."""

    def unquoted(piece: re.Match[str]) -> str:
        plain, escaped, single, double = piece.groups("")
        return plain + escaped + single + re.sub(r'\\(["\\])', r"\1", double)

    words = []
    for word in _WORD.finditer(text):
        if word["unclosed"]:
            raise ValueError("No closing quotation")
        words.append(_PIECE.sub(unquoted, word[0]))
    return words


def _valid_blend(flag: str, ingredients: list[Ingredient]) -> list[Ingredient]:
    if not 0 < sum(ingredient.weight or 0 for ingredient in ingredients) < math.inf:
        raise UserError(f"the weights of {flag} must add up to a finite number above zero.")
    return ingredients


def _weight(flag: str, word: str) -> float:
    if (weight := _amount(word)) is None:
        raise UserError(f"{flag} has {word!r} where a weight belongs. Use a number, 0 or above.")
    return weight


def _interval(flag: str, word: str) -> Interval:
    start, _, end = map(_amount, word.partition(":"))
    if start is None or end is None or not start < end <= 1:
        raise UserError(f"{flag} has the range {word!r}. Use START:END with 0 <= START < END <= 1.")
    return Interval(start, end)


def _amount(word: str) -> float | None:
    return float(word) if _is_number(word) and 0 <= float(word) < math.inf else None


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
