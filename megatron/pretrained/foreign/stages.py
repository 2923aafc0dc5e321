"""Which of Megatron's pipeline ranks held each weight, and in which order."""

from collections.abc import Collection, Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

from megatron.config.errors import UserError
from megatron.config.megatron_split import megatron_split
from megatron.pretrained.foreign.arguments import Arguments
from megatron.pretrained.foreign.names import BLOCK, HEAD, block_of, split_expert

#: A pipeline rank, and one of its chunks.
Stage = tuple[int, int]


def _moved(order: list[str], part: str, before: str) -> list[str]:
    rest = [each for each in order if each != part]
    rest.insert(rest.index(before), part)
    return rest


#: The plain order, and Transformer Engine's, in which a norm is part of the layer that follows it.
_BLOCK_ORDERS = (
    [*BLOCK],
    _moved([*BLOCK], "attention_norm", "attention.qkv"),
    _moved(
        _moved([*BLOCK], "attention.q_latent_norm", "attention.q_up"),
        "attention.kv_latent_norm",
        "attention.kv_up",
    ),
)
_EXPERT_PARTS = "up.weight", "up.bias", "down.weight", "down.bias"


class Order(NamedTuple):
    """The names of a rank's parameters, in an order in which it may have made them."""

    names: list[str]
    #: Whether each expert's matrices lie transposed, as in the old `GroupedMLP`.
    transposes_experts: bool = False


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

    def parameter_orders(
        self, stage: Stage, names: Collection[str], experts: range
    ) -> Iterator[Order]:
        """The orders in which a stage may have made those of these weights that it had."""
        held = [name for name in names if self.home(name) == stage]
        first, last = ([n for n in held if n.startswith(end)] for end in ("embedding.", "head."))
        first.sort(reverse=True)  # The words come before the positions.
        last = [name for name in last if name != HEAD]
        has_head = stage == self._last and (HEAD in names or stage != (0, 0))
        for parts, (of_experts, transposes) in product(_BLOCK_ORDERS, _expert_orders(experts)):
            inner = [name for part in parts for name in _tensors(part, of_experts)]
            of_blocks = (f"blocks.{block}.{n}" for block in self.blocks[stage] for n in inner)
            made = [name for name in of_blocks if split_expert(name)[0] in names]
            yield Order([*first, *made, *last, *[HEAD] * has_head], transposes)


def _tensors(part: str, of_experts: list[str]) -> list[str]:
    """A part's own, and those that are made before the next part."""
    following = [*of_experts, "mlp.shared_gate"] if part == "mlp.router" else []
    return [f"{part}.weight", f"{part}.bias", *following]


def _expert_orders(experts: range) -> Iterator[Order]:
    """Sequential experts, Transformer Engine's grouped ones, and those of the old `GroupedMLP`."""
    name = "mlp.experts.{}.{}".format
    yield Order([name(number, part) for number in experts for part in _EXPERT_PARTS])
    if experts:
        yield Order([name(number, part) for part in _EXPERT_PARTS for number in experts])
        # A buffer holds the parameters in reverse, but the experts within one in their order.
        names = [name(number, part) for part in _EXPERT_PARTS for number in experts[::-1]]
        yield Order(names, transposes_experts=True)
