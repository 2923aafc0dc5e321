"""GPT as a list of pipe layers: an embedding, the blocks, and a head that computes the loss."""

from functools import partial

from torch import Tensor, nn

from megatron import kernels
from megatron.config.model import ModelConfig
from megatron.model.batch import MicroBatch
from megatron.model.block import Block
from megatron.model.norm import Norm
from megatron.model.spec import LayerContext, LayerSpec, PipeModel
from megatron.parallel.group import Group
from megatron.parallel.linear import column_parallel_linear
from megatron.parallel.vocabulary import cross_entropy, embed
from megatron.parallel.weight import Placement, Weight

# Megatron-DeepSpeed's class names, which users' --pp-partition-method patterns are written for.
EMBEDDING, TRANSFORMER = "EmbeddingPipe", "ParallelTransformerLayerPipe"

_ALONE = Group()


def gpt(config: ModelConfig, vocab_size: int, seq_length: int) -> PipeModel:
    vocab_size = config.vocab_rows(vocab_size)
    tied = {} if config.untie_embeddings_and_output_weights else {"words": "embedding.words"}
    embedding = LayerSpec(
        "embedding",
        partial(Embedding, config, vocab_size),
        EMBEDDING,
        tied=tied,
        flops=config.hidden_size,
    )
    blocks = (
        LayerSpec(
            f"blocks.{number}",
            partial(Block, config),
            TRANSFORMER,
            recomputable=True,
            splits_sequence=True,
            flops=config.block_flops(seq_length),
        )
        for number in range(config.num_layers)
    )
    head = LayerSpec(
        "head",
        partial(Head, config, vocab_size),
        EMBEDDING,
        tied=tied,
        flops=2 * config.hidden_size * vocab_size,
        tokenwise=True,
    )
    return PipeModel((embedding, *blocks, head), config.hidden_size)


class Embedding(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, context: LayerContext) -> None:
        super().__init__()
        self.group = context.tp_group
        self.words = _word_table(config, vocab_size, self.group)
        self.norm = None
        if config.embed_layernorm:
            self.norm = Norm(config.hidden_size, eps=1e-5, centre=True)
        self.positions, self.position_offset = None, config.position_offset
        if config.positions == "absolute" and config.max_position_embeddings:
            shape = config.max_position_embeddings + config.position_offset, config.hidden_size
            self.positions = Weight.declare(Placement.replicated(shape), std=config.init_method_std)
        self.dropout = context.dropout("output", config.hidden_dropout)

    def forward(self, tokens: Tensor, batch: MicroBatch) -> Tensor:
        x = embed(tokens, self.words, self.group)
        if self.norm is not None:
            x, _ = self.norm(x)
        if self.positions is not None:
            offset = self.position_offset
            x = x + embed(
                batch.positions + offset if offset else batch.positions, self.positions, _ALONE
            )
        return kernels.bias_dropout_add(x, None, None, self.dropout.draw(batch, self.training))


class Head(nn.Module):
    def __init__(self, config: ModelConfig, vocab_size: int, context: LayerContext) -> None:
        super().__init__()
        self.group, self.stream = context.tp_group, context.stream
        self.norm = Norm.of(config)
        self.words = _word_table(config, vocab_size, self.group)

    def logits(self, x: Tensor) -> Tensor:
        """This rank's columns, padding included."""
        normed, _ = self.norm(x)
        return column_parallel_linear(normed, self.words, None, self.stream)

    def whole_logits(self, x: Tensor) -> Tensor:
        """All real columns, on every rank. No gradient passes."""
        logits = self.logits(x)
        if self.group.size > 1:
            logits = self.group.stack(logits).movedim(0, -2).flatten(-2)
        return logits[..., : self.words.placement.shape[0]]

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        losses = cross_entropy(self.logits(x), batch.labels, self.words.placement, self.group)
        return (losses * batch.loss_mask).sum()


def _word_table(config: ModelConfig, vocab_size: int, group: Group) -> Weight:
    padded = config.padded_vocab_size(vocab_size, group.size)
    placement = Placement.split((vocab_size, config.hidden_size), 0, group, padded_rows=padded)
    return Weight.declare(placement, std=config.init_method_std)
