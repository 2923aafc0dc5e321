"""The transformer block."""

from torch import Tensor, nn

from megatron import kernels
from megatron.config.model import ModelConfig
from megatron.model.attention import Attention
from megatron.model.batch import MicroBatch
from megatron.model.norm import Norm
from megatron.model.spec import LayerContext
from megatron.parallel.linear import ColumnParallelLinear, RowParallelLinear
from megatron.parallel.residual import ResidualStream


class Mlp(nn.Module):
    """If gated, the first weight's rows alternate gate and up, so any split keeps pairs whole."""

    def __init__(self, config: ModelConfig, stream: ResidualStream) -> None:
        super().__init__()
        hidden, width, bias = config.hidden_size, config.ffn_size, not config.disable_bias_linear
        self.activation = kernels.Activation(config.nonlinearity, gated=config.gate is not None)
        rows = 2 * width if self.activation.gated else width
        self.up = ColumnParallelLinear(hidden, rows, stream, std=config.init_method_std, bias=bias)
        self.down = RowParallelLinear(width, hidden, stream, std=config.output_std, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        """The output's bias is left for the block to fuse."""
        x = kernels.bias_activation(self.up(x, add_bias=False), self.up.bias, self.activation)
        return self.down(x)


class Block(nn.Module):
    def __init__(self, config: ModelConfig, context: LayerContext) -> None:
        super().__init__()
        self.skip_from_norm = config.apply_residual_connection_post_layernorm
        self.is_parallel = config.parallel_residual
        self.attention_norm = Norm.of(config)
        self.attention = Attention(config, context)
        self.attention_dropout = context.dropout("attention_output", config.hidden_dropout)
        self.mlp_norm = Norm.of(config)
        self.mlp = Mlp(config, context.stream)
        self.mlp_dropout = context.dropout("mlp_output", config.hidden_dropout)

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        normed, skip = self._fork(self.attention_norm, x)
        if self.is_parallel:
            for_mlp, skip = self.mlp_norm(skip)
        x = kernels.bias_dropout_add(
            self.attention(normed, batch),
            self.attention.output.bias,
            skip,
            self.attention_dropout.draw(batch, self.training),
        )
        normed, skip = (for_mlp, x) if self.is_parallel else self._fork(self.mlp_norm, x)
        return kernels.bias_dropout_add(
            self.mlp(normed), self.mlp.down.bias, skip, self.mlp_dropout.draw(batch, self.training)
        )

    def _fork(self, norm: Norm, x: Tensor) -> tuple[Tensor, Tensor]:
        normed, skip = norm(x)
        return normed, normed.to(x.dtype) if self.skip_from_norm else skip
