"""The bytes that one micro-batch takes in one layer, tensor by tensor.

A layer's input and output, and the output's gradient, are left for `passes` to count.
"""

from typing import NamedTuple

from megatron.kernels.attention.kernel import WIDEST_HEAD
from megatron.model.attention import attention_heads
from megatron.model.block import Block
from megatron.model.gpt import Embedding, Head
from megatron.pipeline.loss import TOKENS_AT_ONCE
from megatron.planner.layers import Layer
from megatron.planner.workload import Workload


class Footprint(NamedTuple):
    #: From forward until backward.
    kept: int
    #: The most during a forward pass that keeps nothing.
    forward: int
    #: The most during backward, with what is left of `kept`.
    backward: int
    #: From backward until the weights' gradients, under a schedule that parts the two.
    postponed: int = 0
    #: Dropped after forward, and made again in backward.
    remade: int = 0


def footprint(layer: Layer, work: Workload) -> Footprint:
    if layer.module is Block:
        return _block(layer, work)
    if layer.module is Embedding:
        return _embedding(work)
    if issubclass(layer.module, Head):
        return _head(layer, work)
    # Of a user's layer, only the input is sure to be kept.
    return Footprint(0, work.stream_bytes, work.stream_bytes)


def _stores_scores(work: Workload) -> bool:
    too_wide = work.config.model.head_size > WIDEST_HEAD and not work.cluster.is_cpu
    return work.config.compute.attention_backend == "softmax" or too_wide


def _block(layer: Layer, work: Workload) -> Footprint:
    """Each branch is a norm, a column-parallel linear, a core, and a row-parallel linear."""
    model, stream, whole = work.config.model, work.stream_bytes, _whole(work)
    normed = work.held_elements * work.value_bytes
    gathered = whole * work.config.parallel.splits_sequence

    mixed = _columns(work, model.num_attention_heads * model.head_size)
    qkv = mixed + 2 * _columns(work, model.query_groups * model.head_size)
    core = _attention_core(work, mixed, qkv)
    activated = _columns(work, model.ffn_size)
    up = activated * (2 if model.gate else 1)

    attention = normed + mixed + (qkv if work.config.compute.recompute_attention else core.kept)
    between_branches = stream * (not model.parallel_residual)
    needed = attention + between_branches + normed + up + activated
    remakes = work.config.compute.recomputes_linear_inputs(model.hidden_size, work.cluster.is_cpu)
    remade = (2 * normed + activated) * remakes
    kept, at_mlp = needed - remade, needed - 2 * normed * remakes
    forward = stream + normed + max(core.forward, up + activated, activated + whole)

    # A column-parallel linear's backward has its gathered input, and its input's gradient.
    in_linear = gathered + whole
    in_attention = stream + normed + mixed + max(core.backward, qkv + in_linear - mixed)
    if not (work.layout.schedule.splits_backward and any(s.trainable for s in layer.matrices)):
        in_mlp = at_mlp + max(up, whole + activated, in_linear - activated)
        return Footprint(kept, forward, max(in_mlp, in_attention), 0, remade)
    # Each linear leaves its whole input, and its output's whole gradient.
    of_mlp, of_attention = 2 * whole + activated + up, 2 * whole + mixed + qkv
    in_mlp = at_mlp + whole + max(up + activated, in_linear)
    in_attention += of_mlp + whole
    return Footprint(kept, forward, max(in_mlp, in_attention), of_mlp + of_attention, remade)


def _attention_core(work: Workload, query: int, qkv: int) -> Footprint:
    """From the fused projection, which it counts, to the mixed values, which it does not."""
    model, compute = work.config.model, work.config.compute
    unpacked = qkv * (not attention_heads(model, work.topology.tp).are_views)
    drops = bool(model.attention_dropout and work.trains)
    if not _stores_scores(work):
        is_ours = drops or model.positions == "alibi" or compute.deterministic_mode
        is_ours = is_ours or work.cluster.is_cpu or work.value_bytes == 4
        separate_gradients = unpacked if is_ours else qkv
        again = query * compute.recompute_attention
        return Footprint(qkv, qkv + unpacked + query, 2 * qkv + separate_gradients + query + again)
    scores = _columns(work, model.num_attention_heads * work.config.batch.seq_length)
    with_dropped = scores * (1 + drops)
    in_float32 = 2 * with_dropped * (work.value_bytes == 2)
    return Footprint(
        qkv + scores,
        qkv + unpacked + with_dropped + in_float32 + 2 * query,
        qkv + with_dropped + max(scores, in_float32 * compute.recompute_attention) + 4 * query,
    )


def _embedding(work: Workload) -> Footprint:
    whole = _whole(work)
    # The gradient is masked under TP, and widened to the precision of the sum.
    masked = whole * (work.topology.tp > 1)
    widened = whole * 2 * (work.gradient_bytes > work.value_bytes)
    postponed = whole * work.layout.schedule.splits_backward
    kept = whole * work.config.model.embed_layernorm
    return Footprint(kept, 3 * whole, kept + masked + widened, postponed)


def _head(layer: Layer, work: Workload) -> Footprint:
    """It runs forward and backward at once, on a few tokens at a time."""
    hidden, on_cpu = work.layout.model.hidden_size, work.cluster.is_cpu
    at_once = TOKENS_AT_ONCE["cpu" if on_cpu else "cuda"] if layer.tokenwise else work.tokens
    tokens, whole = min(at_once, work.tokens), work.tokens * hidden * work.residual_bytes
    # In 16 bits a CPU also needs the logits in float32, for one product or another.
    logit_bytes = 6 if on_cpu and work.value_bytes == 2 else work.value_bytes
    logits = tokens * layer.matrices[0].elements // hidden * logit_bytes
    normed = tokens * hidden * work.value_bytes
    gathered = whole * work.config.parallel.splits_sequence
    earlier_gradients = whole - whole * tokens // work.tokens
    forward = gathered + normed + logits
    return Footprint(0, forward, max(forward + normed + earlier_gradients, gathered + 2 * whole))


def _whole(work: Workload) -> int:
    """All positions of a tensor as wide as the residual stream."""
    return work.tokens * work.layout.model.hidden_size * work.value_bytes


def _columns(work: Workload, width: int) -> int:
    """One TP rank's part of a tensor this wide."""
    return work.tokens * width // work.topology.tp * work.value_bytes
