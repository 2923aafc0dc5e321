"""Megatron-LM's rule for which blocks each pipeline rank holds."""

from megatron.config.divisors import round_up
from megatron.config.errors import UserError
from megatron.config.plural import counted

_FIRST, _LAST = "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"


def megatron_split(
    num_layers: int,
    ranks: int,
    chunks: int = 1,
    *,
    first: int | None = None,
    last: int | None = None,
    counts_embedding: bool = False,
    counts_loss: bool = False,
) -> dict[tuple[int, int], range]:
    """The blocks of each (pipeline rank, chunk), counted from 0 and in the model's order.

    `first` and `last` are the blocks of those two ranks, over all their chunks. Without them the
    embedding and the loss may each take the place of a block.
    """
    if ranks == 1:
        return {(0, 0): range(num_layers)}
    if first is None and last is None:
        sizes = _even_sizes(num_layers, ranks * chunks, counts_embedding, counts_loss)
    else:
        sizes = _sizes_of_a_round(num_layers, ranks, chunks, first, last) * chunks
    split, start = {}, 0
    for stage, size in enumerate(sizes):
        split[stage % ranks, stage // ranks] = range(start, start := start + size)
    return split


def _even_sizes(blocks: int, stages: int, counts_embedding: bool, counts_loss: bool) -> list[int]:
    ends = ["the embedding"] * counts_embedding + ["the loss"] * counts_loss
    size, left_over = divmod(blocks + len(ends), stages)
    if left_over:
        raise UserError(
            f"{' and '.join([counted(blocks, 'block'), *ends])} cannot be shared evenly among "
            f"{stages} pipeline stages. Use --num-layers "
            f"{round_up(blocks + len(ends), stages) - len(ends)}, or drop the --account-for flags."
        )
    return [size - counts_embedding, *[size] * (stages - 2), size - counts_loss]


def _sizes_of_a_round(
    blocks: int, ranks: int, chunks: int, first: int | None, last: int | None
) -> list[int]:
    """The size of a chunk on each rank."""
    ends = {name: size for name, size in ((_FIRST, first), (_LAST, last)) if size is not None}
    for name, size in ends.items():
        if size % chunks:
            raise UserError(
                f"{name} {size} cannot be cut into a rank's {chunks} chunks. "
                f"Make it {round_up(size, chunks)}."
            )
    rest, others = blocks - sum(ends.values()), ranks - len(ends)
    size = max(1, rest // (others * chunks)) if others else 0
    if rest != size * others * chunks:
        given = " and ".join(f"{name} {size}" for name, size in ends.items())
        raise UserError(
            f"{given} cannot split {counted(blocks, 'block')} over {ranks} pipeline ranks: "
            + (
                f"what is left must be a positive multiple of {others * chunks}, but is {rest}."
                if others
                else f"they must add up to {blocks}."
            )
            + " Change that, or drop the flags for an automatic split."
        )
    on_first, on_last = (size if end is None else end // chunks for end in (first, last))
    return [on_first, *[size] * (ranks - 2), on_last]
