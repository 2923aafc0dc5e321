"""The flags of the model's size and of its attention. `ModelConfig` builds on them."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from megatron.config.divisors import nearest_divisor
from megatron.config.errors import UserError
from megatron.config.fields import Config, flag
from megatron.config.patterns import spelt_windows, windowed_layers


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(Config):
    """The blocks' number and width, their heads, and what a query sees."""

    num_layers: int = flag("Transformer blocks.", at_least=1, at_most=10_000)
    hidden_size: int = flag("Width of the residual stream.", at_least=1, at_most=1 << 20)
    num_attention_heads: int = flag("Query heads.", at_least=1, at_most=1 << 16)
    kv_channels: int | None = flag(
        "Size of a head. Unset: hidden / heads.", None, at_least=1, at_most=1 << 16
    )
    group_query_attention: bool = flag("Let query heads share key and value heads.", False)
    num_query_groups: int = flag(
        "Key and value heads, with --group-query-attention.", 1, at_least=1
    )
    window_size: str | None = flag(
        "Let each token attend to a sliding window of W tokens: itself and the W-1 before it.",
        None,
        metavar="W-1,0",
    )
    window_attn_skip_freq: str | None = flag(
        "Give every Nth layer full attention instead of --window-size. Or a list like [1,1,0]*4, "
        "with 1 for each layer that has the window.",
        None,
        metavar="N",
    )
    qk_layernorm: bool = flag("Normalise each query and key head, before its rotation.", False)
    wide_qk_layernorm: bool = flag(
        "Normalise all query heads together, and all key heads, as OLMo 2 does.", False
    )
    softmax_scale: float | None = flag(
        "The factor of attention's scores. Unset: 1 / sqrt(size of a head).", None, above=0
    )
    attention_soft_cap: float | None = flag(
        "Replace each scaled score s of attention by C x tanh(s / C).",
        None,
        at_least=1e-3,
        at_most=1e6,
        metavar="C",
    )

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def query_groups(self) -> int:
        return self.num_query_groups if self.group_query_attention else self.num_attention_heads

    @property
    def score_scale(self) -> float:
        return self.softmax_scale or self.usual_score_scale

    @property
    def usual_score_scale(self) -> float:
        return self.head_size**-0.5

    @cached_property
    def windows(self) -> tuple[int | None, ...]:
        """For each layer, the number of keys that a query sees. None is all before it."""
        text = "-1,0" if self.window_size is None else self.window_size
        if not (match := re.fullmatch(r"[(\s]*(-1|\d{1,9})\s*,\s*0[)\s]*", text)):
            raise UserError(f"--window-size is {text!r}. For a window of W tokens, write W-1,0.")
        pattern = windowed_layers(self.window_attn_skip_freq, self.num_layers)
        return tuple(int(match[1]) + 1 or None if has_one else None for has_one in pattern)

    def architecture(self) -> dict[str, object]:
        """What gives trained weights their meaning, whichever flags spelt it."""
        return {
            "--num-layers": self.num_layers,
            "--hidden-size": self.hidden_size,
            "--num-attention-heads": self.num_attention_heads,
            "--kv-channels": self.head_size,
            "--num-query-groups": self.query_groups,
            "--qk-layernorm": self.qk_layernorm,
            "--wide-qk-layernorm": self.wide_qk_layernorm,
        }

    def check(self) -> None:
        heads, _ = self.num_attention_heads, self.windows
        if self.hidden_size % heads and not self._has_head_size():
            raise UserError(
                f"--num-attention-heads {heads} does not divide --hidden-size {self.hidden_size}. "
                f"{nearest_divisor(self.hidden_size, heads)} heads would work."
            )
        if heads % self.query_groups:
            raise UserError(
                f"--num-query-groups {self.query_groups} does not divide --num-attention-heads "
                f"{heads}. {nearest_divisor(heads, self.query_groups)} groups would work."
            )
        self.at_most_one("qk_layernorm", "wide_qk_layernorm")

    def _has_head_size(self) -> bool:
        return self.kv_channels is not None

    def _respelt(self) -> dict[str, Any]:
        """The flags that have several spellings, each in its usual one."""
        is_usual = self.score_scale == self.usual_score_scale
        return {
            "kv_channels": self.head_size,
            "group_query_attention": True,
            "num_query_groups": self.query_groups,
            **spelt_windows(self.windows),
            "softmax_scale": None if is_usual else self.softmax_scale,
        }

    def _idle_fields(self) -> list[str]:
        """The flags that the others leave without effect."""
        names = [] if self.group_query_attention else ["num_query_groups"]
        return names + ["window_attn_skip_freq"] * (self.window_size is None)
