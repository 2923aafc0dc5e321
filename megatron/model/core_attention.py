"""Attention between its projections: positions, masks, dropout and the KV cache."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from megatron import kernels
from megatron.config.context_parallel import Form, form_of
from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.config.positions import ROTARY_FLAGS
from megatron.kernels.attention.kernel import WIDEST_HEAD
from megatron.kernels.attention.problem import Problem
from megatron.model.batch import MicroBatch
from megatron.model.context import LayerContext
from megatron.model.module import Collective, Footprint, Load, MegatronModule
from megatron.parallel.ulysses import ulysses_attention
from megatron.parallel.zigzag import zigzag_attention
from megatron.parallel.zigzag_costs import ZigzagCosts


class CoreAttention(MegatronModule):
    """Causal attention as the flags describe it, over whole query groups on each TP rank."""

    flags = f"""window_size window_attn_skip_freq attention_dropout softmax_scale attention_soft_cap
        multi_latent_attention {" ".join(ROTARY_FLAGS)}"""
    slopes: Tensor | None

    def __init__(self, context: LayerContext) -> None:
        super().__init__()
        config, self._context = context.config, context
        all_heads = config.num_attention_heads
        own = context.tp_group.share(all_heads)
        by_layer = {"--window-attn-skip-freq": config.windows, "--no-rope-freq": config.unrotated}
        if context.layer_number is None:
            for flag in (flag for flag, values in by_layer.items() if len(set(values)) > 1):
                raise UserError(
                    f"{flag} goes by the blocks' numbers, and {context.name} has none. Give its "
                    "LayerSpec a layer_number."
                )
        layer, groups = (context.layer_number or 1) - 1, config.query_groups
        sizes = groups // context.tp_group.size, all_heads // groups, config.head_size
        self._short_and_long = tuple(
            kernels.Heads(*sizes, _rotary(config, layer, is_long)) for is_long in (False, True)
        )
        # A micro-batch's own length would make a sample's maths depend on its neighbours.
        self.heads = self._short_and_long[context.seq_length > config.original_length]
        #: The options that do not depend on the micro-batch.
        self.options = kernels.AttentionOptions(
            config.score_scale,
            first_head=own.start,
            window=config.windows[layer],
            soft_cap=config.attention_soft_cap,
        )
        self.cp_group = context.groups.cp
        self.cp_form: Form = form_of(context.cp_comm_type, layer, sizes[0], self.cp_group.size)
        self.choice = context.compute.attention_backend
        self.recomputes = context.compute.recompute_attention
        self.dropout = context.dropout("attention", config.attention_dropout)
        slopes = None
        if config.positions == "alibi":
            slopes = torch.tensor(alibi_slopes(all_heads)[own.start : own.stop])
        self.register_buffer("slopes", slopes, persistent=False)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, batch: MicroBatch) -> Tensor:
        """Takes this rank's heads of each, and gives [sample, position, head * channel]."""
        groups, _, channels, _ = self.heads
        parts = (x.reshape(*x.shape[:2], groups, -1, channels) for x in (query, key, value))
        return self.fused(torch.cat(list(parts), 3).flatten(2), batch)

    def fused(self, qkv: Tensor, batch: MicroBatch) -> Tensor:
        """`forward` of one tensor, which runs group by group: query heads, a key, a value."""
        scale, _, first_head, *_, window, cap = self.options
        dropout = self.dropout.draw(batch, self.training)
        starts, documents = batch.document_start, batch.documents
        options = kernels.AttentionOptions(
            scale, dropout, first_head, starts, self.slopes, documents, window, cap
        )
        heads = self.heads if batch.is_long is None else self._short_and_long[batch.is_long]
        if batch.cache:
            return batch.cache.attend(qkv, heads, options, self.choice)
        if self.cp_group.size == 1:
            rows = batch.compaction.expand(qkv) if batch.compaction else qkv
            mixed = kernels.self_attention(rows, heads, options, self.choice, self.recomputes)
            return batch.compaction.compact(mixed) if batch.compaction else mixed
        attend = zigzag_attention if self.cp_form == "zig-zag" else ulysses_attention
        return attend(qkv, heads, options, self.choice, self.cp_group, self.recomputes)

    def problem(self, device: torch.device, samples: int, positions: int) -> Problem:
        """What its kernel must solve in training, for the trial at the start of a run."""
        heads, group = self.heads, self.cp_group
        problem = Problem(device, self._context.dtype, heads, samples, positions)
        if self.cp_form == "zig-zag":
            problem = problem._replace(zigzag_rank=group.rank, zigzag_ranks=group.size)
        else:
            problem = problem._replace(heads=heads._replace(groups=heads.groups // group.size))
        return problem._replace(
            dropout=self.dropout.probability,
            has_alibi=self.slopes is not None,
            window=self.options.window,
            soft_cap=self.options.soft_cap,
        )

    def flops(self, seq_length: int) -> int:
        """Two products over the keys that a query sees, which without a window average half."""
        window = min(self.options.window or seq_length, seq_length)
        channels = self._context.config.num_attention_heads * self.heads.channels
        return 2 * channels * window * (2 * seq_length - window) // seq_length

    def cached_columns(self) -> int:
        return 2 * self.heads.groups * self.heads.channels

    def recomputed_flops(self, seq_length: int) -> int:
        return self.flops(seq_length) * self.recomputes

    def collectives(self, load: Load) -> Iterator[Collective]:
        if self.cp_group.size == 1:
            return
        if self.cp_form == "zig-zag":
            for during, kind, size in self._zigzag_costs(load).messages(load.trains):
                yield Collective(during, kind, "cp", size)
            return
        query, qkv = self._bytes(load)
        for size in qkv, query:
            yield Collective("F", "all-to-all", "cp", size)
        for size in *[query] * (2 - self.recomputes), qkv:
            yield Collective("B", "all-to-all", "cp", size)

    def footprint(self, load: Load) -> Footprint:
        """The next linear keeps the output, so it is not among the kept bytes here."""
        (query, qkv), alone = self._bytes(load), self._footprint_alone(load)
        if self.cp_group.size == 1:
            return alone
        if self.cp_form == "zig-zag":
            costs, kind = self._zigzag_costs(load), self._kernel_kind(load)
            return Footprint(
                *costs.footprint(self.options, kind, self._drops(load), self.recomputes)
            )
        # A swap has its input, the message that leaves and the one that arrives.
        kept = alone.kept - qkv
        forward = max(alone.forward, 3 * qkv, 2 * qkv + 3 * query)
        backward = max(alone.backward + (2 - self.recomputes) * query, kept + 4 * qkv + 2 * query)
        return Footprint(alone.kept, forward, backward)

    def _zigzag_costs(self, load: Load) -> ZigzagCosts:
        samples = load.tokens * self.cp_group.size // load.seq_length
        return ZigzagCosts(self.heads, self.cp_group, samples, load.seq_length, load.element_size)

    def _drops(self, load: Load) -> bool:
        return bool(self.dropout.probability and load.trains)

    def _kernel_kind(self, load: Load) -> Literal["tiled", "library", "softmax"]:
        """The kind of kernel that will most likely run. Ours are tiled."""
        context = self._context
        if self.choice != "auto" or not (context.for_cpu or self.heads.channels <= WIDEST_HEAD):
            return "softmax"
        is_ours = self._drops(load) or self.slopes is not None or context.compute.deterministic_mode
        is_ours |= self.options.soft_cap is not None
        return "tiled" if is_ours or context.for_cpu or load.element_size == 4 else "library"

    def _bytes(self, load: Load) -> tuple[int, int]:
        """Those of the queries, and of the fused projection."""
        groups, sharing, channels, _ = self.heads
        key = load.columns(groups * channels)
        return sharing * key, (sharing + 2) * key

    def _footprint_alone(self, load: Load) -> Footprint:
        (groups, sharing, _, _), (query, qkv) = self.heads, self._bytes(load)
        unpacked = qkv * (not self.heads.are_views)
        if (kind := self._kernel_kind(load)) != "softmax":
            # A library's kernel cannot write its gradients into the fused tensor.
            separate = qkv if kind == "library" else unpacked
            backward = 2 * qkv + separate + query * (2 + self.recomputes)
            return Footprint(qkv, qkv + unpacked + query, backward)
        scores = load.columns(groups * sharing * load.seq_length)
        with_dropped = scores * (1 + self._drops(load))
        in_float32 = 2 * with_dropped * (load.element_size == 2)
        cap_slopes = scores * 4 // load.element_size * (self.options.soft_cap is not None)
        return Footprint(
            qkv + scores * (not self.recomputes),
            qkv + unpacked + with_dropped + in_float32 + 2 * query,
            qkv + with_dropped + max(scores + cap_slopes, in_float32 * self.recomputes) + 5 * query,
        )


def _rotary(config: ModelConfig, layer: int, is_long: bool) -> kernels.Rotary | None:
    if not config.rotary_channels or config.unrotated[layer]:
        return None
    plain = kernels.Rotary(config.rotary_channels, config.rotary_base, config.turns_neighbours)
    if config.windows[layer] and config.window_rotary_base:
        return plain._replace(base=config.window_rotary_base)
    return plain._replace(slowdowns=config.rotary_slowdowns(is_long), gain=config.rotary_gain)


def alibi_slopes(heads: int) -> list[float]:
    """Press et al. (2021): a geometric series, filled up from the next finer one."""
    power = 1 << (heads.bit_length() - 1)
    slopes = [2 ** (-8 * k / power) for k in range(1, power + 1)]
    return slopes + [2 ** (-4 * k / power) for k in range(1, 2 * (heads - power), 2)]
