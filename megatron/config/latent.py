"""The flags of multi-latent attention. `ModelConfig` builds on them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from megatron.config import rotary
from megatron.config.errors import UserError
from megatron.config.fields import flag, flag_name
from megatron.config.positions import PositionConfig

_SIZES = "q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim"
_WIDTH = {"at_least": 1, "at_most": 1 << 16}


@dataclass(frozen=True, kw_only=True)
class LatentConfig(PositionConfig):
    """DeepSeek's attention, whose heads are projected up from a few channels of each token."""

    multi_latent_attention: bool = flag(
        "Use DeepSeek's latent attention. --qk-layernorm then normalises the latents.", False
    )
    q_lora_rank: int | None = flag(
        "Width of the queries' latent in latent attention. Unset: they have none.", None, **_WIDTH
    )
    kv_lora_rank: int = flag(
        "Width of the latent that keys and values share in latent attention.", 32, **_WIDTH
    )
    qk_head_dim: int = flag(
        "Channels without RoPE in a query or key head of latent attention.", 128, **_WIDTH
    )
    qk_pos_emb_head_dim: int = flag(
        "Channels with RoPE in a query or key head of latent attention.", 64, **_WIDTH
    )
    v_head_dim: int = flag("Size of a value head in latent attention.", 128, **_WIDTH)
    latent_norm_epsilon: float | None = flag(
        "Added to the variance in latent attention's norms. Unset: --layernorm-epsilon.",
        None,
        above=0,
    )
    rope_type: Literal["rope", "yarn"] | None = flag(
        "Whether --rotary-scaling-factor is YaRN's in latent attention. Unset: yarn.", None
    )

    @property
    def latent_key_size(self) -> int:
        return self.qk_head_dim + self.qk_pos_emb_head_dim

    @property
    def head_size(self) -> int:
        """The kernels take heads of one size, so latent attention pads the narrower kind."""
        if not self.multi_latent_attention:
            return super().head_size
        return max(self.latent_key_size, self.v_head_dim)

    @property
    def usual_score_scale(self) -> float:
        """What --mscale-all-dim takes from the rotary channels' gain goes to all channels."""
        if not self.multi_latent_attention:
            return super().usual_score_scale
        gain = rotary.yarn_gain(self.rotary_scaling_factor, self.mscale_all_dim)
        return gain**2 * self.latent_key_size**-0.5

    @property
    def positions(self) -> str:
        """Latent attention brings its own rotation, so Megatron's scripts often ask for none."""
        is_implied = self.multi_latent_attention and self.position_embedding_type == "none"
        return "rotary" if is_implied else super().positions

    @property
    def rotary_channels(self) -> int:
        return self.qk_pos_emb_head_dim if self.multi_latent_attention else super().rotary_channels

    @property
    def turns_neighbours(self) -> bool:
        return self.multi_latent_attention or self.rotary_interleaved

    def tiny_latents(self, size: int) -> dict[str, Any]:
        """Small sizes in place of its own. LongRoPE's factors fix the rotary channels."""
        if not self.multi_latent_attention:
            return {}
        rotated = self.qk_pos_emb_head_dim if self.rope_scaling == "longrope" else size // 2
        sizes = self.q_lora_rank and 2 * size, size, size, rotated, size
        return dict(zip(_SIZES, sizes, strict=True))

    def architecture(self) -> dict[str, object]:
        is_latent = self.multi_latent_attention
        sizes = {flag_name(n): getattr(self, n) if is_latent else None for n in _SIZES}
        return {"--multi-latent-attention": is_latent} | sizes | super().architecture()

    def check(self) -> None:
        if self.multi_latent_attention:
            self._check_latent()
        elif self.rope_type == "yarn":
            raise UserError(
                "--rope-type yarn is for --multi-latent-attention. Without that, use "
                "--position-embedding-type yarn."
            )
        super().check()

    def _check_latent(self) -> None:
        for other in "wide_qk_layernorm", "rotary_percent":
            self.at_most_one("multi_latent_attention", other)
        if self.positions != "rotary":
            raise UserError("--multi-latent-attention needs --position-embedding-type rope.")
        if self.query_groups != self.num_attention_heads:
            raise UserError(
                "--multi-latent-attention gives each query head its own key and value. Drop "
                "--group-query-attention."
            )
        if self.qk_pos_emb_head_dim % 2:
            raise UserError("RoPE turns pairs of channels. Make --qk-pos-emb-head-dim even.")
        if self.rope_scaling != "yarn" and self.mscale_all_dim and self.rotary_scaling_factor > 1:
            raise UserError(
                "without YaRN, --mscale-all-dim only scales latent attention's scores. Replace it "
                f"by --softmax-scale {self.usual_score_scale}, or use --rope-type yarn."
            )

    def _has_head_size(self) -> bool:
        return self.multi_latent_attention or super()._has_head_size()

    def _asks_for_yarn(self, flags: Mapping[str, Any]) -> bool:
        is_named = super()._asks_for_yarn(flags)
        if not self.multi_latent_attention:
            return is_named
        has_factor = flags["rotary_scaling_factor"] > 1 and not flags["longrope_long_factors"]
        return flags["rope_type"] != "rope" and (is_named or has_factor)

    def _respelt(self) -> dict[str, Any]:
        flags = super()._respelt()
        if not self.multi_latent_attention:
            return flags
        del flags["kv_channels"]
        if self.rope_scaling == "yarn":
            # The scores' scale follows the factor, so these stay for a run that changes it.
            mscales = {"mscale": self.mscale_all_dim or 1.0, "mscale_all_dim": self.mscale_all_dim}
            gain, usual = self.rotary_gain, rotary.yarn_gain(self.rotary_scaling_factor, **mscales)
            flags["rotary_attention_factor"] = None if math.isclose(gain, usual) else gain
            flags |= mscales
        return flags

    def _idle_fields(self) -> list[str]:
        if not self.multi_latent_attention:
            return [*super()._idle_fields(), *_SIZES, "latent_norm_epsilon", "rope_type"]
        names = [*super()._idle_fields(), "kv_channels", "rotary_interleaved"]
        if self.rope_scaling == "yarn" and "mscale_all_dim" in names:
            names.remove("mscale_all_dim")
        return names + ["latent_norm_epsilon"] * (not self.qk_layernorm)
