"""Other Megatrons' flags that have no field here: those without effect, and those that we refuse.

foreign.toml lists them. A flag is refused if it would change the maths or the data, or if the
command is there to do what it asks. It has no effect if it changes only speed, memory, rounding or
logs, or is a detail of a feature that is refused.
"""

import functools
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources

from megatron.config.flags.words import Typed


@dataclass(frozen=True)
class ForeignFlag:
    #: Its table in foreign.toml: refused, refused_with_experts or without_effect.
    kind: str
    #: Why it has no effect, or what to do instead. A group of flags shares it.
    why: str
    #: How many values it takes: 0, 1 or *.
    count: int | str
    #: The values at which a refused flag asks for nothing.
    harmless: tuple[str, ...]

    @property
    def is_refused(self) -> bool:
        return self.kind == "refused"

    def asks_for_nothing(self, words: Sequence[str], typed: Mapping[str, Sequence[str]]) -> bool:
        """`typed` is the whole command, since a harmless value may be another flag's."""
        harmless = {"none"} | {
            _plain(value) for each in self.harmless for value in typed.get(each, [each])
        }
        return bool(self.count and words) and harmless.issuperset(map(_plain, words))


@functools.cache
def foreign_flags() -> Mapping[str, ForeignFlag]:
    table = tomllib.loads(resources.files(__package__).joinpath("foreign.toml").read_text("utf-8"))
    flags = {}
    for kind, groups in table.items():
        for group in groups:
            for entry in group["flags"].split():
                name, equals, values = entry.partition("=")
                count: int | str = "*" if values == "*" else len(equals)
                harmless = tuple(values.split("|")) if values.strip("*") else ()
                flags[name] = ForeignFlag(kind, group["why"], count, harmless)
    return flags


def refusals(flags: Iterable[Typed]) -> list[str]:
    """One sentence for each missing feature, with all the flags that ask for it."""
    by_reason: dict[str, list[str]] = {}
    for flag in flags:
        by_reason.setdefault(foreign_flags()[flag.name].why, []).append(str(flag))
    return [
        f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} not supported. {why}"
        for why, names in by_reason.items()
    ]


def _plain(word: str) -> float | str:
    try:
        return float(word)
    except ValueError:
        return word.lower()
