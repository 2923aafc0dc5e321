"""What a block is made of, with stand-ins for what needs a GPU.

A stand-in has the same weights in the same order, which decides their places in the optimizer's
state.
"""

from copy import copy
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import experts, grouped_gemm_util


def layer_spec(args, has_experts=True):
    spec = get_gpt_layer_local_spec(
        num_experts=args.num_experts if has_experts else None,
        moe_grouped_gemm=args.moe_grouped_gemm,
        qk_layernorm=args.qk_layernorm,
        multi_latent_attention=args.multi_latent_attention,
        normalization=args.normalization,
    )
    block = spec.submodules
    attention, mlp = block.self_attention.submodules, block.mlp.submodules
    if args.multi_latent_attention:
        attention.core_attention, multi_latent_attention.TELinear = LatentCore, WholeLinear
    if args.moe_grouped_gemm:
        grouped_gemm_util.grouped_gemm = grouped_gemm_util.ops = SimpleNamespace(gmm=_grouped_mm)
    if args.transformer_impl != "transformer_engine":
        return spec
    block.sharded_state_dict_keys_map = {}
    if not args.multi_latent_attention:
        block.input_layernorm, attention.linear_qkv = IdentityOp, NormedLinear
    else:
        attention.linear_q_down_proj = attention.linear_kv_down_proj = WholeLinear
    if args.multi_latent_attention and args.qk_layernorm:
        attention.q_layernorm = attention.kv_layernorm = IdentityOp
        attention.linear_q_up_proj = attention.linear_kv_up_proj = NormedLinear
    if not (args.num_experts and has_experts):
        block.pre_mlp_layernorm, mlp.linear_fc1 = IdentityOp, NormedLinear
    elif args.moe_grouped_gemm:
        mlp.experts.module = experts.TEGroupedMLP
        mlp.experts.submodules = MLPSubmodules(linear_fc1=GroupedLinear, linear_fc2=GroupedLinear)
    return spec


class NormedLinear(ColumnParallelLinear):
    """Stands in for Transformer Engine's `LayerNormLinear`."""

    def __init__(self, width, *arguments, **options):
        super().__init__(width, *arguments, **options)
        norm = {"layer_norm_weight": torch.nn.Parameter(torch.ones(width))}
        if self.config.normalization == "LayerNorm":
            norm["layer_norm_bias"] = torch.nn.Parameter(torch.zeros(width))
        for weight in norm.values():
            weight.sequence_parallel = self.config.sequence_parallel
        self._parameters = norm | self._parameters

    def forward(self, x):
        gain, eps = self.layer_norm_weight, self.config.layernorm_epsilon
        if self.config.normalization == "LayerNorm":
            return super().forward(F.layer_norm(x, gain.shape, gain, self.layer_norm_bias, eps))
        return super().forward(F.rms_norm(x, gain.shape, gain, eps))


class WholeLinear(torch.nn.Linear):
    """Stands in for Transformer Engine's `Linear` in the mode in which TP does not split it."""

    def __init__(self, inputs, outputs, *, config, init_method, **_):
        super().__init__(inputs, outputs, bias=False)
        init_method(self.weight)
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, x):
        return super().forward(x), None


class GroupedLinear(torch.nn.Module):
    """Stands in for Transformer Engine's, which has weight0, weight1, ... and then the biases."""

    def __init__(self, count, inputs, outputs, *, pg_collection, **options):
        super().__init__()
        self.groups, is_first = pg_collection, options["tp_comm_buffer_name"] == "fc1"
        kind = ColumnParallelLinear if is_first else RowParallelLinear
        options |= {"tp_group": pg_collection.expt_tp} | ({} if is_first else _SPLIT_INPUT)
        # A list keeps their own names out of the state dictionary.
        self.linears = [kind(inputs, outputs, **options) for _ in range(count)]
        for name in ("weight", "bias")[: 1 + options["bias"]]:
            for number, linear in enumerate(self.linears):
                self.register_parameter(f"{name}{number}", getattr(linear, name))

    def forward(self, rows, counts):
        pairs = zip(self.linears, rows.split(counts), strict=True)
        outputs, biases = zip(*(linear(part) for linear, part in pairs), strict=True)
        return torch.cat(outputs), None if biases[0] is None else biases

    def sharded_state_dict(self, prefix, sharded_offsets, metadata):
        state, count, ep, offsets = {}, len(self.linears), self.groups.ep, sharded_offsets
        for number, linear in enumerate(self.linears):
            place = len(offsets), ep.rank() * count + number, ep.size() * count
            for key, part in linear.sharded_state_dict(prefix, (*offsets, place), metadata).items():
                part.replica_id = *part.replica_id[:2], self.groups.expt_dp.rank()
                state[f"{key}{number}"] = part
        return state


_SPLIT_INPUT = {"input_is_parallel": True}


class LatentCore(DotProductAttention):
    """The local attention, which must be told that values have a size of their own."""

    def __init__(self, config, k_channels=None, v_channels=None, **options):
        config = copy(config)
        config.kv_channels = config.v_head_dim
        super().__init__(config, **options)


def _grouped_mm(rows, matrices, counts, trans_b):
    return torch.cat([*map(torch.mm, rows.split(counts.tolist()), matrices)])
