"""The transformer block."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from megatron import kernels
from megatron.config.model import ModelConfig
from megatron.model.attention import Attention
from megatron.model.batch import MicroBatch
from megatron.model.norm import Norm
from megatron.model.remake import remade_in_backward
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
        up = self.up(x, add_bias=False)
        activate = partial(kernels.bias_activation, up, self.up.bias, self.activation)
        with remade_in_backward(activated := activate(), activate, self.remakes):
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
        attended, skip = self._branch(self.attention_norm, partial(self.attention, batch=batch), x)
        if self.is_parallel:
            transformed, skip = self._branch(self.mlp_norm, self.mlp, skip)
        dropout = self.attention_dropout.draw(batch, self.training)
        x = kernels.bias_dropout_add(attended, self.attention.output.bias, skip, dropout)
        del attended
        if not self.is_parallel:
            transformed, x = self._branch(self.mlp_norm, self.mlp, x)
        dropout = self.mlp_dropout.draw(batch, self.training)
        return kernels.bias_dropout_add(transformed, self.mlp.down.bias, x, dropout)

    def _branch(
        self, norm: Norm, layer: Callable[[Tensor], Tensor], x: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The layer's output, and the skip connection to add it to."""
        normed, skip = norm(x)
        with remade_in_backward(normed, lambda: norm(x)[0], self.remakes):
            return layer(normed), normed.to(x.dtype) if self.skip_from_norm else skip


def _remakes(config: ModelConfig, context: LayerContext) -> bool:
    return context.compute.remakes_linear_inputs(config.hidden_size, context.device.type == "cpu")
