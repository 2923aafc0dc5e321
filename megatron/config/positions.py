"""The flags of how the model knows a token's position. `ModelConfig` builds on them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from megatron.config import rotary
from megatron.config.attention import AttentionConfig
from megatron.config.errors import UserError
from megatron.config.fields import flag
from megatron.config.patterns import spelt_pattern, unrotated_layers

_SYNONYMS = {"learned_absolute": "absolute", "rope": "rotary", "yarn": "rotary"}
_LENGTH, _GAIN = "rope_original_max_position_embeddings", "rotary_attention_factor"
#: The flags that each rotary scaling reads, but for YaRN's --position-embedding-type.
_SCALINGS = {
    "linear": "rotary_seq_len_interpolation_factor",
    "llama3": f"""use_rope_scaling rope_scaling_factor {_LENGTH} rope_low_freq_factor
        rope_high_freq_factor""",
    "yarn": f"""rotary_scaling_factor {_LENGTH} {_GAIN} yarn_beta_fast yarn_beta_slow mscale
        mscale_all_dim no_yarn_correction_range_round_to_int""",
    "longrope": f"""longrope_short_factors longrope_long_factors rotary_scaling_factor {_LENGTH}
        {_GAIN}""",
}
_SCALING_FLAGS = list(dict.fromkeys(" ".join(_SCALINGS.values()).split()))
ROTARY_FLAGS = [
    *["rotary_base", "rotary_percent", "rotary_interleaved", "no_rope_freq", "window_rotary_base"],
    *_SCALING_FLAGS,
]


@dataclass(frozen=True, kw_only=True)
class PositionConfig(AttentionConfig):
    """A table of positions, ALiBi, or a rotary embedding with its scaling."""

    position_embedding_type: Literal[
        "absolute", "learned_absolute", "rotary", "rope", "yarn", "alibi", "none"
    ] = flag("How positions are encoded. yarn is rope with YaRN's scaling.", "absolute")
    max_position_embeddings: int | None = flag(
        "The longest sequence. Required for absolute positions.", None, at_least=1, at_most=1 << 24
    )
    position_offset: int = flag(
        "Unused rows at the start of the table of positions. OPT has 2.",
        0,
        at_least=0,
        at_most=1024,
    )
    rotary_base: float = flag("Base of the rotary frequencies.", 10_000, above=0)
    rotary_percent: float = flag("Share of each head that RoPE turns.", 1.0, above=0, at_most=1)
    rotary_interleaved: bool = flag(
        "Let RoPE turn pairs of neighbouring channels, not one from each half.", False
    )
    no_rope_freq: str | None = flag(
        "Leave every Nth layer without RoPE. Or a list like [0,0,0,1]*8, with 1 for those.",
        None,
        metavar="N",
    )
    window_rotary_base: float | None = flag(
        "Give the layers that have a window this rotary base, and no scaling.", None, above=0
    )
    rotary_seq_len_interpolation_factor: float = flag(
        "Scale RoPE linearly: divide all positions by this.", 1.0, at_least=1
    )
    use_rope_scaling: bool = flag("Slow the low rotary frequencies, as Llama 3.1 does.", False)
    rope_scaling_factor: float = flag("Slowdown under --use-rope-scaling.", 8.0, at_least=1)
    rope_low_freq_factor: float = flag(
        "--use-rope-scaling fully slows what turns less often in the original length.", 1.0, above=0
    )
    rope_high_freq_factor: float = flag(
        "--use-rope-scaling spares what turns more often in the original length.", 4.0, above=0
    )
    rope_original_max_position_embeddings: int | None = flag(
        "The length that a rotary scaling extends. Unset: 4096, or 8192 with --use-rope-scaling.",
        None,
        aliases=("--yarn-original-max-position-embeddings",),
        at_least=2,
    )
    rotary_scaling_factor: float = flag(
        "How many times YaRN or LongRoPE extends the context.", 1.0, at_least=1
    )
    rotary_attention_factor: float | None = flag(
        "The gain of YaRN's or LongRoPE's cosines and sines. Unset: by --rotary-scaling-factor.",
        None,
        above=0,
    )
    yarn_beta_fast: float = flag(
        "YaRN spares what turns more often in the original length.", 32.0, above=0
    )
    yarn_beta_slow: float = flag(
        "YaRN fully slows what turns less often in the original length.", 1.0, above=0
    )
    no_yarn_correction_range_round_to_int: bool = flag(
        "Let YaRN's blend start and end between two pairs of channels.", False
    )
    mscale: float = flag(
        "YaRN's gain is 1 + 0.1 x this x ln(--rotary-scaling-factor).", 1.0, at_least=0
    )
    mscale_all_dim: float = flag(
        "YaRN's gain is divided by 1 + 0.1 x this x ln(--rotary-scaling-factor).", 0.0, at_least=0
    )
    longrope_short_factors: tuple[float, ...] = flag(
        "LongRoPE's slowdown of each pair of channels, for texts within the original length.", ()
    )
    longrope_long_factors: tuple[float, ...] = flag(
        "LongRoPE's slowdown of each pair of channels, for longer texts.", ()
    )

    @property
    def positions(self) -> str:
        return _SYNONYMS.get(self.position_embedding_type, self.position_embedding_type)

    @property
    def learned_positions(self) -> int | None:
        """The longest text that a table of absolute positions allows. Other kinds set no limit."""
        return self.max_position_embeddings if self.positions == "absolute" else None

    @property
    def rotary_channels(self) -> int:
        return int(self.head_size * self.rotary_percent) if self.positions == "rotary" else 0

    @property
    def turns_neighbours(self) -> bool:
        return self.rotary_interleaved

    @cached_property
    def unrotated(self) -> tuple[bool, ...]:
        """For each layer, whether --no-rope-freq leaves it without RoPE."""
        return unrotated_layers(self.no_rope_freq, self.num_layers)

    @property
    def rope_scaling(self) -> str | None:
        """linear, llama3, yarn or longrope."""
        return next(iter(self._scalings()), None) if self.positions == "rotary" else None

    @property
    def original_length(self) -> int:
        return self.rope_original_max_position_embeddings or (
            8192 if self.use_rope_scaling else 4096
        )

    @property
    def longest_short_text(self) -> int | None:
        """Under LongRoPE, the length beyond which a text takes the long factors."""
        return self.original_length if self.rope_scaling == "longrope" else None

    def rotary_slowdowns(self, is_long: bool) -> rotary.Slowdowns:
        """What the scaling divides each pair's frequency by. Without one it is empty."""
        pairs, length = (self.rotary_channels, self.rotary_base), self.original_length
        match self.rope_scaling:
            case "linear":
                return (self.rotary_seq_len_interpolation_factor,) * (self.rotary_channels // 2)
            case "llama3":
                turns = self.rope_low_freq_factor, self.rope_high_freq_factor
                return rotary.llama3_slowdowns(*pairs, self.rope_scaling_factor, length, *turns)
            case "yarn":
                turns = self.yarn_beta_slow, self.yarn_beta_fast
                factor, rounds = (
                    self.rotary_scaling_factor,
                    not self.no_yarn_correction_range_round_to_int,
                )
                return rotary.yarn_slowdowns(*pairs, factor, length, *turns, rounds)
            case "longrope":
                return self.longrope_long_factors if is_long else self.longrope_short_factors
        return ()

    @property
    def rotary_gain(self) -> float:
        """What the scaling multiplies the cosines and sines by."""
        factor, stated = self.rotary_scaling_factor, self.rotary_attention_factor
        match self.rope_scaling:
            case "yarn":
                return stated or rotary.yarn_gain(factor, self.mscale, self.mscale_all_dim)
            case "longrope":
                return stated or rotary.longrope_gain(factor, self.original_length)
        return 1

    def replaced_by(self, given: Mapping[str, Any]) -> list[str]:
        """The flags of its rotary scaling, if those that are `given` choose another, or none."""
        is_kept = list(self._scalings(given)) == [self.rope_scaling]
        return [] if is_kept else _SCALING_FLAGS

    def architecture(self) -> dict[str, object]:
        is_learned, is_rotary = self.positions == "absolute", self.positions == "rotary"
        return super().architecture() | {
            "--position-embedding-type": self.positions,
            "--max-position-embeddings": self.learned_positions,
            "--position-offset": self.position_offset if is_learned else None,
            "--rotary-percent": self.rotary_percent if is_rotary else None,
            "--rotary-interleaved": self.turns_neighbours and is_rotary,
            "--no-rope-freq": spelt_pattern(self.unrotated, True) if is_rotary else None,
        }

    def check(self) -> None:
        super().check()
        _ = self.unrotated
        if self.positions == "absolute" and self.max_position_embeddings is None:
            raise UserError("add --max-position-embeddings, at least as large as --seq-length.")
        if self.positions != "rotary":
            return
        if self.rotary_channels % 2 or not self.rotary_channels:
            raise UserError(
                f"rotary positions turn pairs of channels, but --rotary-percent "
                f"{self.rotary_percent} of a head of {self.head_size} is {self.rotary_channels}. "
                "Change it or --kv-channels to make that even."
            )
        if len(chosen := self._scalings()) > 1:
            raise UserError(f"{' and '.join(chosen.values())} each scale RoPE. Keep one of them.")
        self._check_scaling()

    def _check_scaling(self) -> None:
        kind, pairs = self.rope_scaling, self.rotary_channels // 2
        if kind == "llama3" and self.rope_low_freq_factor >= self.rope_high_freq_factor:
            raise UserError("--rope-low-freq-factor must be below --rope-high-freq-factor.")
        if kind == "yarn" and (self.yarn_beta_slow > self.yarn_beta_fast or self.rotary_base <= 1):
            raise UserError(
                "YaRN needs --rotary-base above 1, and --yarn-beta-slow up to --yarn-beta-fast."
            )
        if kind == "longrope" and not all(
            len(factors) == pairs and all(0 < each < math.inf for each in factors)
            for factors in (self.longrope_short_factors, self.longrope_long_factors)
        ):
            raise UserError(
                f"--longrope-short-factors and --longrope-long-factors each need {pairs} numbers "
                "above 0, one for each pair of rotary channels."
            )

    def _respelt(self) -> dict[str, Any]:
        kind, factor, length = self.rope_scaling, self.rotary_scaling_factor, self.original_length
        flags = super()._respelt()
        flags["position_embedding_type"] = "yarn" if kind == "yarn" else self.positions
        if self.positions != "rotary":
            return flags
        usual = rotary.yarn_gain(factor) if kind == "yarn" else rotary.longrope_gain(factor, length)
        is_alike = not any(self.windows) or (self.window_rotary_base, kind) == (
            self.rotary_base,
            None,
        )
        flags |= {
            "no_rope_freq": spelt_pattern(self.unrotated, True),
            "window_rotary_base": None if is_alike else self.window_rotary_base,
            # These say which scaling it has, so a change of scaling shows in them.
            "rotary_seq_len_interpolation_factor": self.rotary_seq_len_interpolation_factor,
            "use_rope_scaling": self.use_rope_scaling,
            "longrope_short_factors": self.longrope_short_factors,
            "longrope_long_factors": self.longrope_long_factors,
        }
        if kind not in (None, "linear"):
            flags[_LENGTH] = length
        if kind in ("yarn", "longrope"):
            flags[_GAIN] = None if math.isclose(self.rotary_gain, usual) else self.rotary_gain
        return flags

    def _idle_fields(self) -> list[str]:
        names = super()._idle_fields() + ["position_offset"] * (self.positions != "absolute")
        if self.positions != "rotary":
            return names + ROTARY_FLAGS
        read = _SCALINGS.get(self.rope_scaling or "", "").split()
        names += [name for name in _SCALING_FLAGS if name not in read]
        if self.rotary_attention_factor:
            names += [name for name in ("mscale", "mscale_all_dim") if name in read]
        return names + ["window_rotary_base"] * (not any(self.windows))

    def _scalings(self, given: Mapping[str, Any] = {}) -> dict[str, str]:
        """The scalings that its flags and the `given` ask for, each with the words that do."""
        flags = {**vars(self), **given}
        asked = {
            ("linear", "--rotary-seq-len-interpolation-factor"): (
                flags["rotary_seq_len_interpolation_factor"] != 1
            ),
            ("llama3", "--use-rope-scaling"): flags["use_rope_scaling"],
            ("yarn", "--position-embedding-type yarn"): self._asks_for_yarn(flags),
            ("longrope", "LongRoPE's factors"): (
                flags["longrope_short_factors"] or flags["longrope_long_factors"]
            ),
        }
        return dict(scaling for scaling, is_asked in asked.items() if is_asked)

    def _asks_for_yarn(self, flags: Mapping[str, Any]) -> bool:
        return bool(flags["position_embedding_type"] == "yarn")
