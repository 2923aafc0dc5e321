"""LayerNorm and RMSNorm, replicated over the tensor-parallel ranks."""

from torch import Tensor, nn

from megatron import kernels
from megatron.config.model import ModelConfig
from megatron.parallel.weight import Placement, Weight


class Norm(nn.Module):
    def __init__(self, size: int, *, eps: float, centre: bool) -> None:
        super().__init__()
        self.eps, self.centre = eps, centre
        placement = Placement.replicated((size,))
        self.weight = Weight.declare(placement, mean=1.0)
        self.bias = Weight.declare(placement) if centre else None

    @classmethod
    def of(cls, config: ModelConfig) -> "Norm":
        centre = config.normalization == "LayerNorm"
        return cls(config.hidden_size, eps=config.layernorm_epsilon, centre=centre)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The normalised x, and x for the skip connection."""
        return kernels.norm_and_skip(x, self.weight, self.bias, self.eps, centre=self.centre)

    def after_add(
        self, x: Tensor, x_bias: Tensor | None, residual: Tensor, dropout: kernels.Dropout | None
    ) -> tuple[Tensor, Tensor]:
        """The same of residual + dropout(x + x_bias), in one pass."""
        return kernels.bias_dropout_add_norm(
            x, x_bias, residual, dropout, self.weight, self.bias, self.eps, centre=self.centre
        )
