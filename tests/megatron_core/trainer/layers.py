"""What a block is made of."""

import torch
import torch.nn.functional as F
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.identity_op import IdentityOp


def layer_spec(args):
    spec = get_gpt_layer_local_spec(
        qk_layernorm=args.qk_layernorm, normalization=args.normalization
    )
    if args.transformer_impl == "transformer_engine":
        block = spec.submodules
        block.input_layernorm = block.pre_mlp_layernorm = IdentityOp
        block.self_attention.submodules.linear_qkv = block.mlp.submodules.linear_fc1 = NormedLinear
        block.sharded_state_dict_keys_map = {}
    return spec


class NormedLinear(ColumnParallelLinear):
    """Stands in for Transformer Engine's `LayerNormLinear`, which needs a GPU.

    It has the same weights in the same order, which decides their places in the optimizer's state.
    """

    def __init__(self, width, *arguments, **options):
        super().__init__(width, *arguments, **options)
        norm = {"layer_norm_weight": torch.nn.Parameter(torch.ones(width))}
        if self.config.normalization == "LayerNorm":
            norm["layer_norm_bias"] = torch.nn.Parameter(torch.zeros(width))
        self._parameters = norm | self._parameters

    def forward(self, x):
        gain, eps = self.layer_norm_weight, self.config.layernorm_epsilon
        if self.config.normalization == "LayerNorm":
            return super().forward(F.layer_norm(x, gain.shape, gain, self.layer_norm_bias, eps))
        return super().forward(F.rms_norm(x, gain.shape, gain, eps))
