"""The transformer block."""

from torch import Tensor, nn

from megatron import kernels
from megatron.config.errors import UserError
from megatron.model.batch import MicroBatch
from megatron.model.branches import Attention, Mlp
from megatron.model.context import LayerContext
from megatron.model.module import Footprint, Load, MegatronModule, described, footprint_of
from megatron.model.norm import Norm
from megatron.model.recompute import recompute_output
from megatron.model.spec import Build, build_module


class Block(MegatronModule):
    """Two residual branches, each after its norm. Their biases, dropout and sums are fused."""

    def __init__(
        self, context: LayerContext, attention: Build = Attention, mlp: Build = Mlp
    ) -> None:
        super().__init__()
        config, self._context = context.config, context
        self.skip_from_norm = config.apply_residual_connection_post_layernorm
        self.is_parallel = config.parallel_residual
        self.recomputes = context.recomputes_linear_inputs
        self.attention_norm, self.attention = Norm.of(context), build_module(attention, context)
        self.attention_dropout = context.dropout("attention_output", config.hidden_dropout)
        self.mlp_norm, self.mlp = Norm.of(context), build_module(mlp, context)
        self.mlp_dropout = context.dropout("mlp_output", config.hidden_dropout)

    def forward(self, x: Tensor, batch: MicroBatch) -> Tensor:
        normed, x = self.attention_norm(x)
        branch, bias = self._branch(self.attention, normed, self.attention_norm, x, batch)
        skip = normed.to(x.dtype) if self.skip_from_norm else x
        dropout = self.attention_dropout.draw(batch, self.training)
        del normed

        if self.is_parallel:
            normed, x = self.mlp_norm(x)
            skip = kernels.bias_dropout_add(branch, bias, x, dropout)
        else:
            normed, x = self.mlp_norm.after_add(branch, bias, skip, dropout)
            skip = normed.to(x.dtype) if self.skip_from_norm else x
        del branch
        branch, bias = self._branch(self.mlp, normed, self.mlp_norm, x, batch)
        del normed
        dropout = self.mlp_dropout.draw(batch, self.training)
        return kernels.bias_dropout_add(branch, bias, skip, dropout)

    def _branch(
        self, module: nn.Module, normed: Tensor, norm: Norm, x: Tensor, batch: MicroBatch
    ) -> tuple[Tensor, Tensor | None]:
        """A branch's output, and the bias that is still to be added to it."""
        if type(module) is Attention or type(module) is Mlp:
            with recompute_output(normed, lambda: norm(x)[0], self.recomputes):
                return module(normed, batch, add_bias=False), module.output_bias
        # The fused kernels trust their shapes.
        if getattr(output := module(normed, batch), "shape", None) != normed.shape:
            raise UserError(
                f"{type(module).__name__} in {self._context.name} must return one tensor of its "
                f"input's shape, which is {tuple(normed.shape)}, but gave {described(output)}."
            )
        return output.to(normed.dtype), None

    def footprint(self, load: Load) -> Footprint:
        residual = self._context.residual
        held = residual.held_length(load.tokens) * self._context.config.hidden_size
        normed, summed = held * load.element_size, held * load.residual_element_size
        attention, mlp = (
            footprint_of(branch, load).recomputing(normed * self.recomputes)
            for branch in (self.attention, self.mlp)
        )
        # The first sum is kept for the second norm. Its gradient then waits for attention's.
        between = summed * (not self.is_parallel)
        return attention.plus(between, backward=summed).then(mlp).plus(forward=summed + normed)
