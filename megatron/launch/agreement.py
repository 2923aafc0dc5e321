"""The ranks' check, before the first step, that all of them are about to make the same run."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from megatron.config.errors import UserError
from megatron.config.fields import flag_name
from megatron.config.plural import name_ranks
from megatron.data.files import digest
from megatron.parallel.group import Group

_MOST_NAMED = 3


class Fact(NamedTuple):
    """Something that all ranks must have alike, and how a message shows it."""

    compared: str
    shown: str


#: Each fact, by a label for the user.
Facts = dict[str, Fact]


def plain_facts(values: Mapping[str, object]) -> Facts:
    return {label: Fact(str(value), str(value)) for label, value in values.items()}


def flag_facts(flags: Mapping[str, object]) -> Facts:
    return plain_facts({flag_name(name): value for name, value in flags.items()})


def fingerprinted(name: str, fingerprint: str | None) -> Fact:
    shown = name if len(name) < 200 else f"{name[:200]}..."
    return Fact(str(fingerprint), f"{shown} with the fingerprint {fingerprint!s:.8}")


def require_one_run(own_facts: Callable[[], Facts], ranks: Group) -> None:
    """Compares the ranks' digests. Only if those differ do two ranks send their facts."""
    if ranks.size == 1:
        return
    facts = own_facts()
    own = digest({label: each.compared for label, each in facts.items()})
    if ranks.combine(own, lambda a, b: a if a == b else "") == own:
        return
    digests = ranks.exchange(own)
    kinds = [kind for kind, _ in Counter(digests).most_common(2)]
    camps = [[rank for rank, each in enumerate(digests) if each == kind] for kind in kinds]
    told = ranks.exchange(facts if ranks.rank in (camps[0][0], camps[1][0]) else {})
    one, other, absent = told[camps[0][0]], told[camps[1][0]], Fact("", "none")
    pairs = {label: (one.get(label, absent), other.get(label, absent)) for label in one | other}
    differences = [
        f"{label} is {a.shown} on {name_ranks(camps[0])}, but {b.shown} on {name_ranks(camps[1])}"
        for label, (a, b) in pairs.items()
        if a.compared != b.compared
    ]
    raise UserError(
        f"the ranks would not make the same run: {'; '.join(differences[:_MOST_NAMED])}. Give "
        "every node the same flags and files, with --load on a file system that all share. If "
        "another job was saving there, start again."
    )
