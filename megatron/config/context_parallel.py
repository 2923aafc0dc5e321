"""The two forms of context parallelism, and which of them a layer gets."""

from collections.abc import Sequence
from typing import Literal

from megatron.config.errors import UserError

#: The all-to-all swaps a rank's positions for a share of the heads. The zig-zag gathers the keys.
Form = Literal["all-to-all", "zig-zag"]

#: Megatron's values of --cp-comm-type.
FORMS: dict[str, Form] = {
    "a2a": "all-to-all",
    "p2p": "zig-zag",
    "allgather": "zig-zag",
    "all_gather": "zig-zag",
    "a2a+p2p": "zig-zag",
}


def form_of(comm_types: Sequence[str], layer: int, key_heads: int, ranks: int) -> Form:
    """The form of a layer, counted from 0, with so many key heads on each TP rank."""
    if comm_types:
        return FORMS[comm_types[layer % len(comm_types)].lower()]
    return "zig-zag" if key_heads % ranks else "all-to-all"


def check_comm_types(comm_types: Sequence[str], layers: int, key_heads: int, ranks: int) -> None:
    if len(comm_types) not in (0, 1, layers):
        raise UserError(
            f"--cp-comm-type has {len(comm_types)} values. Give one, or one for each of the "
            f"{layers} layers."
        )
    if key_heads % ranks and "a2a" in map(str.lower, comm_types):
        raise UserError(
            f"--cp-comm-type a2a shares out the key heads, but --context-parallel-size {ranks} "
            f"does not divide the {key_heads} on each TP rank. Drop --cp-comm-type."
        )


def comm_type_notices(comm_types: Sequence[str]) -> list[str]:
    """Says which of Megatron's ways to move the keys are replaced by ours."""
    replaced = dict.fromkeys(name for name in comm_types if FORMS[name.lower()] == "zig-zag")
    notice = (
        f"--cp-comm-type {' '.join(replaced)} runs as the zig-zag form here, which gathers the "
        "keys and values."
    )
    return [notice] if replaced else []
