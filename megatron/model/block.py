"""The transformer block."""

from contextlib import AbstractContextManager
from functools import partial

from torch import Tensor, nn

from megatron import kernels
from megatron.config.model import ModelConfig
from megatron.model.attention import Attention
from megatron.model.batch import MicroBatch
from megatron.model.norm import Norm
from megatron.model.recompute import recompute_output
from megatron.model.spec import LayerContext
from megatron.parallel.linear import ColumnParallelLinear, RowParallelLinear


class Mlp(nn.Module):
    """If gated, the first weight's rows alternate gate and up, so any split keeps pairs whole."""

    def __init__(self, config: ModelConfig, context: LayerContext) -> None:
        super().__init__()
        hidden, width, bias = config.hidden_size, config.ffn_size, not config.disable_bias_linear
        self.activation = kernels.Activation(config.nonlinearity, gated=config.gate is not None)
        self.remakes, stream = _remakes(config, context), context.stream
        rows = 2 * width if self.activation.gated else width
        self.up = ColumnParallelLinear(hidden, rows, stream, std=config.init_method_std, bias=bias)
        self.down = RowParallelLinear(width, hidden, stream, std=config.output_std, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        """The output's bias is left for the block to fuse."""
        up = self.up
        activate = partial(kernels.bias_activation, up(x, add_bias=False), up.bias, self.activation)
        with recompute_output(activated := activate(), activate, self.remakes):
            return self.down(activated)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, context: LayerContext) -> None:
        super().__init__()
        self.skip_from_norm = config.apply_residual_connection_post_layernorm
        self.is_parallel, self.remakes = config.parallel_residual, _remakes(config, context)
        self.attention_norm = Norm.of(config)
        self.attention = Attention(config, context)
        self.attention_dropout = context.dropout("attention_output", config.hidden_dropout)
        self.mlp_norm = Norm.of(config)
        self.mlp = Mlp(config, context)
        self.mlp_dropout = context.dropout("mlp_output", config.hidden_dropout)

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        attention, mlp = self.attention, self.mlp
        normed, x = self.attention_norm(x)
        with self._remaking(normed, self.attention_norm, x):
            branch = attention(normed, batch)
        skip = normed.to(x.dtype) if self.skip_from_norm else x
        dropout = self.attention_dropout.draw(batch, self.training)
        del normed

        if self.is_parallel:
            normed, x = self.mlp_norm(x)
            skip = kernels.bias_dropout_add(branch, attention.output.bias, x, dropout)
        else:
            normed, x = self.mlp_norm.after_add(branch, attention.output.bias, skip, dropout)
            skip = normed.to(x.dtype) if self.skip_from_norm else x
        del branch
        with self._remaking(normed, self.mlp_norm, x):
            branch = mlp(normed)
        del normed
        dropout = self.mlp_dropout.draw(batch, self.training)
        return kernels.bias_dropout_add(branch, mlp.down.bias, skip, dropout)

    def _remaking(self, normed: Tensor, norm: Norm, x: Tensor) -> AbstractContextManager[None]:
        return recompute_output(normed, lambda: norm(x)[0], self.remakes)


def _remakes(config: ModelConfig, context: LayerContext) -> bool:
    return context.compute.recomputes_linear_inputs(
        config.hidden_size, context.device.type == "cpu"
    )
