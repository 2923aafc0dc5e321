"""Which of Megatron's pipeline ranks held each weight, and in which order."""

from collections.abc import Collection, Iterator
from pathlib import Path

from megatron.config.errors import UserError
from megatron.config.megatron_split import megatron_split
from megatron.pretrained.foreign.arguments import Arguments
from megatron.pretrained.foreign.names import BLOCK, HEAD, block_of

#: A pipeline rank, and one of its chunks.
Stage = tuple[int, int]

_PLAIN_ORDER = tuple(BLOCK)
#: Transformer Engine's first norm is part of the QKV layer, which is made after the output's.
_FUSED_ORDER = _PLAIN_ORDER[1], _PLAIN_ORDER[0], *_PLAIN_ORDER[2:]


class Stages:
    """The stages of the run that saved a checkpoint."""

    def __init__(self, args: Arguments, layers: int, ranks: int, chunks: int) -> None:
        self.blocks = megatron_split(
            layers,
            ranks,
            chunks,
            first=args.get("decoder_first_pipeline_num_layers"),
            last=args.get("decoder_last_pipeline_num_layers"),
            counts_embedding=args.get("account_for_embedding_in_pipeline_split", False),
            counts_loss=args.get("account_for_loss_in_pipeline_split", False),
        )
        self._last = ranks - 1, chunks - 1

    def home(self, name: str) -> Stage:
        if (block := block_of(name)) is None:
            return self._last if name.startswith("head.") else (0, 0)
        return next(stage for stage, blocks in self.blocks.items() if block in blocks)

    def require_blocks(self, stage: Stage, names: Collection[str], file: Path) -> None:
        """Refuses a stage with other blocks than it should have, since they have no numbers."""
        if set(map(block_of, names)) - {None} != set(self.blocks[stage]):
            raise UserError(
                f"{file} does not hold the {len(self.blocks[stage])} blocks that the run's "
                "arguments give its stage. Save it again with stages of equal size."
            )

    def parameter_orders(self, stage: Stage, names: Collection[str]) -> Iterator[list[str]]:
        """The orders in which a stage may have made those of these weights that it had."""
        held = [name for name in names if self.home(name) == stage]
        first, last = ([n for n in held if n.startswith(end)] for end in ("embedding.", "head."))
        first.sort(reverse=True)  # The words come before the positions.
        last = [name for name in last if name != HEAD]
        has_head = stage == self._last and (HEAD in names or stage != (0, 0))
        for parts in _PLAIN_ORDER, _FUSED_ORDER:
            of_blocks = (
                f"blocks.{block}.{part}.{kind}"
                for block in self.blocks[stage]
                for part in parts
                for kind in ("weight", "bias")
            )
            yield [*first, *(n for n in of_blocks if n in names), *last, *[HEAD] * has_head]
