"""Calls of every kernel, at sizes that cross the edges of Triton's tiles, stripes and bands."""

import os

import torch

from megatron.kernels import Activation, AdamStep, AttentionOptions, Dropout, QKNorm, reference
from megatron.kernels.philox import TokenShard
from megatron.kernels.specs import E4M3, E5M2, PAGE, Cast, WeightCasts

DROPOUT = Dropout(0.3, key=0x7EDCBA9876543210, first_sample=2**32 - 1)
#: A norm's backward takes two passes over wider rows. It is lowered for the interpreter.
WIDEST_HELD_ROW = 1088 if os.environ.get("TRITON_INTERPRET") == "1" else 8192


def calls(dtype, device):
    """{label: (function name, arguments)}. The label of a variant has a slash."""
    generator = torch.Generator().manual_seed(0)

    def narrow(*shape):
        return wide(*shape).to(dtype)

    def wide(*shape):
        return torch.randn(shape, generator=generator).to(device)

    def norm_backward(rows, columns, stream, centre):
        x = stream(rows, columns)
        mean, rstd = x.float().mean(-1) if centre else None, 1 / x.float().std(-1)
        skip, bias_sum = (stream(rows, columns), wide(columns)) if centre else (None, None)
        return narrow(rows, columns), skip, x, narrow(columns), mean, rstd, wide(columns), bias_sum

    def activation(function, gated, biased):
        x, bias = narrow(11, 528), narrow(528) if biased else None
        grad, bias_sum = narrow(11, 264 if gated else 528), wide(528) if biased else None
        label = "" if function == "gelu_tanh" else f"/{function}"
        kind = Activation(function, gated)
        return {
            f"activation_forward{label}": (x, bias, kind),
            f"activation_backward{label}": (grad, x, bias, kind, bias_sum),
        }

    def decoding():
        places = [[3, 0, 5, 1, 6], [3, 4, 2, 0, 0]], [70, 32]
        table, lengths = (torch.tensor(each, device=device) for each in places)
        return narrow(2, 1, 5 * 24), narrow(7, 2, 1, PAGE, 24), table, lengths

    def add_norm(columns, stream, dropout):
        x, residual, is_gpt = narrow(3, 1, columns), stream(3, 1, columns), dropout is not None
        x_bias, bias = (narrow(columns) if is_gpt else None for _ in range(2))
        grad, _, summed, weight, mean, rstd, *sums = norm_backward(3, columns, stream, is_gpt)
        statistics = mean.view(3, 1) if is_gpt else None, rstd.view(3, 1)
        of_norm = grad.view_as(x), residual, summed.view_as(x), weight, *statistics, *sums
        forward = x, x_bias, residual, dropout, weight, bias, 1e-5, is_gpt
        backward = *of_norm, dropout, dtype, wide(columns) if is_gpt else None
        label = "" if columns == 608 else f"/{columns}"
        return {
            f"dropout_add_norm_forward{label}": forward,
            f"dropout_add_norm_backward{label}": backward,
        }

    def qk_norm(label, tokens, norm):
        qkv, grad = narrow(2, 1, tokens, norm.groups * (norm.sharing + 2) * norm.channels)
        weights = [narrow(width) for width in norm.widths]
        biases = [narrow(width) if norm.centre else None for width in norm.widths]
        sums = [None if each is None else wide(len(each)) for each in (*weights, *biases)]
        moments, projections, shared = None, None, {}
        if norm.ranks > 1:
            moments, projections = reference.qk_norm_moments(qkv, norm), wide(1, tokens, 2, 2)
            shared = {
                "qk_norm_moments": (qkv, norm),
                "qk_norm_projections": (grad, qkv, *weights, moments, norm),
            }
        return shared | {
            f"qk_norm_forward{label}": (qkv, *weights, *biases, moments, norm),
            f"qk_norm_backward{label}": (grad, qkv, *weights, moments, norm, projections, *sums),
        }

    def experts():
        places = torch.randperm(66, generator=generator).int().view(22, 3).to(device)
        ends = torch.tensor([0, 67, 67, 69, 70], dtype=torch.int32, device=device)
        x, grad, weight = narrow(70, 40), narrow(70, 72), narrow(5, 72, 40)
        return {
            "top_k": (wide(2, 35, 20).round(), 3),
            "sort_by_expert": (places.long() % 5, 6),
            "spread_rows": (narrow(22, 528), places),
            "sum_rows": (narrow(66, 528), places, wide(22, 3)),
            "sum_rows/unweighted": (narrow(66, 16), places, None),
            "sum_rows_backward": (narrow(22, 528), narrow(66, 528), places, wide(22, 3)),
            "grouped_project": (x, weight, narrow(5, 72), ends),
            "grouped_matmul": (grad, weight, ends),
            "add_grouped_weight_gradient": (wide(5, 72, 40), grad, x, ends),
            "add_grouped_column_sums": (wide(5, 72), grad, ends),
        }

    starts = (torch.arange(48, dtype=torch.int32) // torch.tensor([[7], [30]]) * 7).int().to(device)
    masked = AttentionOptions(
        0.7, DROPOUT, first_head=5, document_start=starts, alibi_slopes=wide(3) / 9, window=25
    )
    sloped = AttentionOptions(0.2, alibi_slopes=wide(3) / 9, window=66)
    probabilities = narrow(2, 3, 21, 48).abs().tril(16) / 20
    targets = torch.tensor([0, 4100, 4101, -1, 9000], device=device)
    state = wide(2512), narrow(2512), wide(2512), wide(2512).square(), narrow(2512)
    arguments = {
        "fill_normal": (narrow(3, 101), DROPOUT.key, 0.5, 2**35 + 3, 1001),
        "add_column_sums": (wide(304), narrow(2, 35, 304)),
        "add_rows": (wide(5, 528), (torch.arange(22, device=device) - 17).relu(), narrow(22, 528)),
        "norm_forward": (narrow(5, 608), narrow(608), narrow(608), 1e-5, True),
        "norm_forward/rms": (wide(3, 20480), narrow(20480), None, 1e-5, False),
        "norm_backward": norm_backward(5, 608, narrow, centre=True),
        "norm_backward/rms": norm_backward(5, 608, narrow, centre=False),
        "norm_backward/wide": norm_backward(3, WIDEST_HELD_ROW + 8, wide, centre=True),
        "norm_forward/1p": (narrow(5, 608), narrow(608), None, 1e-5, False, True),
        "norm_backward/1p": (*norm_backward(3, WIDEST_HELD_ROW + 8, wide, centre=False), True),
        **add_norm(608, wide, DROPOUT),
        **add_norm(528, narrow, None),
        **add_norm(WIDEST_HELD_ROW + 8, wide, DROPOUT._replace(shard=TokenShard(1, 2, 3))),
        **activation("gelu_tanh", gated=False, biased=True),
        **activation("silu", gated=True, biased=False),
        **activation("gelu_erf", gated=True, biased=True),
        **activation("relu", gated=False, biased=False),
        **activation("squared_relu", gated=False, biased=True),
        **activation("identity", gated=True, biased=True),
        "dropout_add_forward": (narrow(3, 3, 272), narrow(272), wide(3, 3, 272), DROPOUT),
        "dropout_add_forward/bias": (narrow(3, 3, 272), narrow(272), None, None),
        "dropout_add_backward": (wide(3, 3, 272), DROPOUT, dtype, wide(272)),
        "dropout_add_backward/cast": (wide(3, 3, 272), None, dtype, None),
        "softmax_forward": (narrow(2, 3, 21, 48), masked, 16),
        "softmax_forward/causal": (narrow(1, 2, 48, 48), AttentionOptions(0.7), 0),
        "softmax_backward": (narrow(2, 3, 21, 48), probabilities, masked, 16),
        "softmax_backward/causal": (narrow(2, 3, 21, 48), probabilities, AttentionOptions(0.7), 16),
        "unpack_heads": (narrow(2, 23, 2 * 4 * 48), 2, 48, wide(32, 16), wide(32, 16)),
        "pack_heads": (narrow(2, 23, 4, 48), *narrow(2, 2, 23, 2, 48), wide(32, 24), wide(32, 24)),
        "pack_heads/unturned": (*narrow(3, 2, 23, 2, 48), None, None),
        "pack_heads/interleaved": (*narrow(3, 2, 23, 2, 48), wide(32, 12), wide(32, 12), True),
        "decode_attention": (*decoding(), wide(80, 8), wide(80, 8), sloped),
        "decode_attention/interleaved": (*decoding(), wide(80, 6), wide(80, 6), sloped, True),
        "decode_attention/plain": (*decoding(), None, None, AttentionOptions(0.2)),
        "decode_attention/capped": (*decoding(), None, None, sloped._replace(soft_cap=1.5)),
        "log_sum_exp": (narrow(5, 4160) * 9, 4101),
        "log_sum_exp/none": (narrow(2, 16), 0),
        "log_sum_exp/capped": (narrow(2, 4160) * 9, 4101, 5),
        "cross_entropy_backward": (narrow(5, 4160), 4101, wide(5) + 5, targets, wide(5), 0.02),
        "cross_entropy_backward/capped": (narrow(5, 48), 41, wide(5) + 5, targets, wide(5), 0, 2),
        "sum_of_squares": (narrow(9008),),
        "adamw": (*state, AdamStep(3, 0.1, 0.9, 0.95, 1e-8, 0.1, 0.5)),
        **qk_norm("", 9, QKNorm(2, 3, 80, 1e-5, centre=False, plus_one=True)),
        **qk_norm("/shared", 5, QKNorm(2, 3, 48, 1e-5, centre=True, wide=True, ranks=2)),
        **experts(),
    }
    return {label: (label.partition("/")[0], values) for label, values in arguments.items()}


def fp8_calls(dtype, device):
    """Like `calls`, for the kernels that need sm_89. A card calls them only in bfloat16."""
    generator, plain = torch.Generator().manual_seed(0), calls(dtype, device)

    def spread(*shape):
        sizes = 2 ** (4 * torch.randn(*shape[:-1], 1, generator=generator))
        return (sizes * torch.randn(shape, generator=generator)).clamp(-6e4, 6e4).to(device, dtype)

    def cast(narrow, *shape):
        return reference.cast_rows(spread(*shape), narrow)

    def of_weights(shapes, trains):
        casts = [
            WeightCasts(cast(E4M3, *s), cast(E4M3, *s[::-1]) if trains else None) for s in shapes
        ]
        return [spread(*shape) for shape in shapes], casts

    shapes = [(48, 144), (160, 16), (16, 16), (32, 48), (16, 32)]
    pairs = [(cast(E5M2, n, o), cast(E4M3, n, i)) for n, (o, i) in zip((260, 5, 16), shapes)]  # noqa: B905
    ones = Cast(cast(E4M3, 32, 48).values, torch.ones(32, 1, device=device))
    totals, products = ([spread(*s).float() for s in [(272, 112), *shapes[:2]]] for _ in range(2))
    arguments = {
        "cast_rows": (spread(2, 3, 4112), E4M3),
        "cast_rows/narrow": (spread(70, 48), E5M2),
        "cast_weights": of_weights(shapes, trains=True),
        "cast_weights/frozen": of_weights(shapes[:1], trains=False),
        "transpose_casts": (pairs,),
        "scaled_matmul": (spread(5, 32), cast(E5M2, 5, 48), ones, spread(32), False),
        "add_products": (totals, products),
    }
    for label, (name, values) in plain.items():
        if name in reference.fp8.CAST_RESULTS:
            narrow = E5M2 if "backward" in name else E4M3
            arguments[label.replace(name, f"{name}_and_cast")] = narrow, *values
    return {label: (label.partition("/")[0], values) for label, values in arguments.items()}
