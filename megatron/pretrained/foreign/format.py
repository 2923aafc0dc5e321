"""What each format of checkpoint gives: a header, and any weight or moment by our name for it.

Our experts' weights are stacks. A format gives each expert's part, under the name of `of_expert`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.model.gpt import gpt
from megatron.model.sketch import weight_shapes
from megatron.optim.rules import WEIGHT
from megatron.parallel.boxes import Shape
from megatron.pretrained.foreign.arguments import plain_arguments
from megatron.pretrained.foreign.lazy import Lazy, deferred, joined
from megatron.pretrained.foreign.names import (
    HEAD,
    WORDS,
    is_buffer,
    our_name,
    shard_dim,
    split_expert,
)
from megatron.pretrained.foreign.pickles import TorchFile, leaves

#: The optimizer's float32 copy of a weight. `WEIGHT` is the copy that the model computes with.
MASTER = "master"
MOMENTS = "exp_avg", "exp_avg_sq"
_COUNTERS = """
    step common_step base_optimizer_state_step scale growth_tracker hysteresis_tracker cur_scale
    cur_iter last_overflow_iter cur_hysteresis scale_window
""".split()  # noqa: SIM905


class Unplaced(UserError):
    """The optimizer's state cannot be matched with the weights, which may still be good."""


class Format(ABC):
    """One checkpoint's files. Each is opened when a value in it is first needed."""

    title: ClassVar[str]

    def __init__(self, path: Path, header: Mapping[str, Any], model: ModelConfig) -> None:
        self.path, self.header, self.model = path, header, model
        self.args = plain_arguments(header.get("args"))

    @classmethod
    @abstractmethod
    def read_header(cls, path: Path) -> Mapping[str, Any]:
        """The dictionary with `args`, `iteration` and the scheduler's state."""

    @abstractmethod
    def tensor(self, kind: str, name: str) -> Lazy:
        """A weight or its state, joined over TP, with padding and with rows in their order."""

    @abstractmethod
    def table_rows(self) -> int:
        """The rows of the word embeddings, with their padding."""

    @abstractmethod
    def counters(self) -> dict[str, float] | None:
        """Adam's step and the loss scaler's state, by their names. None without an optimizer."""

    @property
    def tp(self) -> int:
        """The number of TP ranks that saved it."""
        return self.args.get("tensor_model_parallel_size", self.args.get("model_parallel_size", 1))

    @property
    def pp(self) -> int:
        return self.args.get("pipeline_model_parallel_size", 1)

    @property
    def ep(self) -> int:
        return self.args.get("expert_model_parallel_size", 1) if self.model.experts else 1

    @property
    def etp(self) -> int:
        return self.args.get("expert_tensor_parallel_size", self.tp)

    @property
    def splits_latents(self) -> bool:
        """Whether TP split latent attention's down projections. That depends on the layers used."""
        return False

    @property
    def qkv_version(self) -> float:
        """Before version 2, queries, keys and values lay in other orders."""
        return self.header.get("checkpoint_version", 0)

    def glu_shards(self, name: str) -> int:
        """How many pairs of halves a gated MLP's first weight or bias has."""
        return len(self.holders(name))

    def holders(self, name: str) -> range:
        """The first ranks of a stage that held a weight's shards, in their order."""
        if (expert := split_expert(name)[1]) is None:
            return range(self.tp)
        first = expert // (self.model.experts // self.ep) * self.etp
        return range(first, first + self.etp)

    def experts_of(self, rank: int) -> range:
        """Those of which a rank of a stage held a shard."""
        count = self.model.experts // self.ep
        first = rank // self.etp % self.ep * count
        return range(first, first + count)

    def shard_dim(self, name: str) -> int | None:
        is_latent = name.endswith((".q_down.weight", ".kv_down.weight"))
        return 0 if is_latent and self.splits_latents else shard_dim(name)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The weights' whole shapes, padding included."""
        rows = self.table_rows()
        return {
            name: (rows, *shape[1:]) if name in (WORDS, HEAD) else shape
            for name, shape in self._unpadded_shapes.items()
        }

    @cached_property
    def _unpadded_shapes(self) -> dict[str, Shape]:
        return weight_shapes(gpt(self.model, vocab_size=1), self.model)

    def shape(self, name: str) -> Shape:
        """The whole shape of a stored tensor. Their last stage has a copy of a tied head."""
        stack, expert = split_expert(WORDS if name == HEAD else name)
        shape = (self.model.experts,) if is_buffer(name) else self.shapes[stack]
        return shape if expert is None else shape[1:]

    def shard_shape(self, name: str) -> Shape:
        """A weight's shape on one of their TP ranks."""
        shape, dim, ranks = self.shape(name), self.shard_dim(name), len(self.holders(name))
        return tuple(size // ranks if each == dim else size for each, size in enumerate(shape))

    def shards(self, kind: str, name: str, find: Callable[[int], Lazy]) -> list[Lazy]:
        """What `find` gives for each of the weight's `holders`."""
        label, shape = self.label(kind, name), self.shard_shape(name)
        return [deferred(label, shape, partial(find, rank)) for rank in self.holders(name)]

    def joined_shards(self, kind: str, name: str, find: Callable[[int], Lazy]) -> Lazy:
        shards, dim = self.shards(kind, name, find), self.shard_dim(name)
        return shards[0] if dim is None else joined(self.label(kind, name), shards, dim)

    def by_our_names(
        self, file: Path, stored: Iterable[tuple[str, Any]], first_block: int = 0, rank: int = 0
    ) -> dict[str, Any]:
        """The stored weights in their order. One that the model has no place for is refused."""
        named, has_bias = {}, self.model.moe_router_enable_expert_bias
        first_expert = self.experts_of(rank).start if rank else 0
        for theirs, value in stored:
            if (name := our_name(theirs, first_block, first_expert)) is None:
                continue
            if self.model.multi_latent_attention:
                name = name.replace(".q_norm.", ".q_latent_norm.")
            stack, expert = split_expert(name)
            is_known = stack in self._unpadded_shapes or name == HEAD
            is_known |= is_buffer(name) and has_bias
            if not is_known or (expert or 0) >= (self.model.experts or 1):
                raise UserError(
                    f"{file} holds {theirs}, for which this GPT has no place. Check the model's "
                    "flags."
                )
            named[name] = value
        return named

    def require(self, name: str, held: Collection[str], file: Path) -> None:
        if name not in held:
            raise UserError(
                f"{file} lacks {name}. Check that the files and the model's flags belong together."
            )

    def label(self, kind: str, name: str) -> str:
        return (
            f"{name} in {self.path}" if kind == WEIGHT else f"the {kind} of {name} in {self.path}"
        )

    def cannot_place(self, cause: str) -> Unplaced:
        return Unplaced(
            f"the optimizer's state in {self.path} cannot be placed for certain: {cause}. Add "
            "--no-load-optim to go on with the weights and a fresh optimizer."
        )


def counters_in(file: TorchFile, tree: Any) -> dict[str, float]:
    """The counters anywhere in an optimizer's state. Each group or weight may repeat the step."""
    found = {path.rpartition(".")[2]: v for path, v in leaves(tree).items() if v is not None}
    return {name: file.number(found[name]) for name in _COUNTERS if name in found}
