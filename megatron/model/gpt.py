"""GPT as a list of pipe layers: an embedding, the blocks, and a head that computes the loss."""

from collections.abc import Iterator
from functools import lru_cache, partial

import torch
from torch import Tensor

from megatron import kernels
from megatron.config.model import ModelConfig
from megatron.model.batch import MicroBatch
from megatron.model.block import Block
from megatron.model.context import LayerContext
from megatron.model.module import Collective, Footprint, Load, MegatronModule
from megatron.model.norm import NoNorm, Norm
from megatron.model.spec import LayerSpec, PipeModel
from megatron.parallel.linear import LOCAL, linear
from megatron.parallel.placement import Placement
from megatron.parallel.vocabulary import cross_entropy, embed
from megatron.parallel.weight import FusedParts, Weight

# Megatron-DeepSpeed's class names, which users' --pp-partition-method patterns are written for.
EMBEDDING, TRANSFORMER = "EmbeddingPipe", "ParallelTransformerLayerPipe"


def gpt(config: ModelConfig, vocab_size: int) -> PipeModel:
    vocab_size = config.vocab_rows(vocab_size)
    tied = {} if config.untie_embeddings_and_output_weights else {"words": "embedding.words"}
    embedding, head = (
        LayerSpec(name, partial(layer, vocab_size), EMBEDDING, tied=tied, tokenwise=True)
        for name, layer in (("embedding", Embedding), ("head", Head))
    )
    blocks = (
        LayerSpec(
            f"blocks.{index}",
            Block,
            TRANSFORMER,
            recomputable=True,
            splits_sequence=True,
            tokenwise=True,
            layer_number=index + 1,
        )
        for index in range(config.num_layers)
    )
    return PipeModel((embedding, *blocks, head), config.hidden_size)


def fused_parts(config: ModelConfig, name: str) -> FusedParts:
    """The parts that a weight of GPT declares, by its global name. Each expert has them all."""
    return _parts_of_a_block(config).get(name.split(".", 2)[-1], FusedParts())


@lru_cache(maxsize=4)
def _parts_of_a_block(config: ModelConfig) -> dict[str, FusedParts]:
    kinds = {has_experts: index + 1 for index, has_experts in enumerate(config.expert_layers)}
    blocks = (Block(LayerContext(config, layer_number=number)) for number in kinds.values())
    weights = (each for block in blocks for each in block.named_parameters())
    return {path: weight.parts for path, weight in weights if isinstance(weight, Weight)}


class Embedding(MegatronModule):
    """The first layer: words, split over the TP ranks, and learned positions."""

    def __init__(self, vocab_size: int, context: LayerContext) -> None:
        super().__init__()
        config, self.group = context.config, context.tp_group
        self.words, self.norm = _word_table(vocab_size, context), None
        if config.embed_layernorm:
            self.norm = Norm(config.hidden_size, context, eps=1e-5, centre=True)
        self.scale = config.hidden_size**0.5 if config.scale_embeddings else None
        self.projection = _projection(config.word_size, config.hidden_size, context)
        self.positions, self.position_offset = None, config.position_offset
        if config.learned_positions:
            shape = config.learned_positions + config.position_offset, config.hidden_size
            self.positions = context.weight(*shape, role="embedding", std=config.init_method_std)
        self.dropout = context.dropout("output", config.hidden_dropout)

    def forward(self, tokens: Tensor, batch: MicroBatch) -> Tensor:
        x = embed(tokens, self.words, self.group)
        if self.scale:
            x = x * self.scale
        if self.projection is not None:
            x = linear(x, self.projection, None, LOCAL, LOCAL)
        if self.norm is not None:
            x, _ = self.norm(x)
        if self.positions is not None:
            rows = batch.positions + offset if (offset := self.position_offset) else batch.positions
            x = x + embed(rows, self.positions, LOCAL.group)
        return kernels.bias_dropout_add(x, None, None, self.dropout.draw(batch, self.training))

    def flops(self, seq_length: int) -> int:
        return self.words.shape[1] + (0 if self.projection is None else 2 * self.projection.numel())

    def footprint(self, load: Load) -> Footprint:
        whole = load.columns(self.words.shape[1])
        # The gradient is masked under TP, and all but the Triton kernel widen it for the sum.
        masked = whole * (self.group.size > 1)
        widened = 2 * whole * (load.grad_element_size > load.element_size)
        kept = whole * ((self.norm is not None) + (self.projection is not None))
        return Footprint(kept, 3 * whole, kept + masked + widened, whole * load.splits_backward)

    def collectives(self, load: Load) -> Iterator[Collective]:
        if self.group.size > 1:
            yield Collective("F", "all-reduce", "tp", load.columns(self.words.shape[1]))


class Readout(MegatronModule):
    """What every last layer starts with: the final norm, and the way back to the words' width."""

    def __init__(self, context: LayerContext) -> None:
        super().__init__()
        config = context.config
        self.norm = NoNorm(context) if config.norm_position == "post" else Norm.of(context)
        self.projection = _projection(config.hidden_size, config.word_size, context)

    def features(self, x: Tensor) -> Tensor:
        x, _ = self.norm(x)
        return x if self.projection is None else linear(x, self.projection, None, LOCAL, LOCAL)


class Head(Readout):
    """The last layer: the logits of this rank's words, and the cross-entropy."""

    flags = "use_z_loss z_loss_strength logit_soft_cap"

    def __init__(self, vocab_size: int, context: LayerContext) -> None:
        super().__init__(context)
        self.group = context.tp_group
        self.residual = context.residual
        self._for_cpu, self.z_loss = context.for_cpu, context.config.z_loss
        self.words, self.soft_cap = _word_table(vocab_size, context), context.config.logit_soft_cap

    def logits(self, x: Tensor) -> Tensor:
        """This rank's columns, padding included."""
        logits, cap = self._uncapped(x), self.soft_cap
        return logits if cap is None else cap * torch.tanh(logits.float() / cap)

    def whole_logits(self, x: Tensor) -> Tensor:
        """All real columns, on every rank. No gradient passes."""
        logits = self.logits(x)
        if self.group.size > 1:
            logits = self.group.stack(logits).movedim(0, -2).flatten(-2)
        return logits[..., : self.words.placement.shape[0]]

    def losses(self, x: Tensor, labels: Tensor, z_loss: float = 0) -> Tensor:
        """Each token's cross-entropy. Its kernels apply the soft cap."""
        logits, vocabulary = self._uncapped(x), self.words.placement
        return cross_entropy(logits, labels, vocabulary, self.group, z_loss, self.soft_cap)

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        return (self.losses(x, batch.labels, self.z_loss) * batch.loss_mask).sum()

    def _uncapped(self, x: Tensor) -> Tensor:
        return linear(self.features(x), self.words, None, self.residual, LOCAL)

    def footprint(self, load: Load) -> Footprint:
        logits, normed = map(load.columns, self.words.shape)
        # In 16 bits a CPU also needs the logits in float32, for one product or another.
        logits *= 3 if self._for_cpu and load.element_size == 2 else 1
        return Footprint(normed + logits, normed + logits, 2 * normed + logits)

    def collectives(self, load: Load) -> Iterator[Collective]:
        if self.group.size > 1:
            yield Collective("F", "all-gather", "tp", 2 * 4 * load.tokens * self.group.size)
            yield Collective("B", "all-reduce", "tp", load.columns(self.words.shape[1]))


def _projection(inputs: int, outputs: int, context: LayerContext) -> Weight | None:
    """Between the words' width and the residual stream's. It starts out keeping their scale."""
    if inputs == outputs:
        return None
    return context.weight(outputs, inputs, role="matrix", std=inputs**-0.5)


def _word_table(vocab_size: int, context: LayerContext) -> Weight:
    config, group = context.config, context.tp_group
    padded = config.padded_vocab_size(vocab_size, group.size)
    placement = Placement.sharded((vocab_size, config.word_size), 0, group, padded)
    table = Weight.declare(placement, "embedding", std=config.init_method_std)
    table.is_word_table = True
    return table
