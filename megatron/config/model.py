"""The architecture, in the spellings of both Megatron-DeepSpeed and today's Megatron-LM."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, Self

from megatron.config.divisors import nearest_divisor, round_up
from megatron.config.errors import UserError
from megatron.config.fields import Config, flag
from megatron.config.patterns import layer_pattern

Nonlinearity = Literal["gelu_tanh", "gelu_erf", "relu", "squared_relu", "silu", "identity"]

_GATE_FUNCTIONS: dict[str, Nonlinearity] = {
    "geglu": "gelu_erf",
    "liglu": "identity",
    "reglu": "relu",
    "swiglu": "silu",
}
_POSITION_SYNONYMS = {"learned_absolute": "absolute", "rope": "rotary"}
#: Only pretraining obeys these. The strength of --use-z-loss is PaLM's.
Z_LOSS_FLAGS, _Z_LOSS_STRENGTH = ("use_z_loss", "z_loss_strength"), 1e-4
#: Flags that `canonical` omits: second spellings, and what trained weights do not depend on.
_NOT_CANONICAL = (
    "swiglu",
    "openai_gelu",
    "init_method_std",
    "make_vocab_size_divisible_by",
    "pad_vocab_size_to",
    *Z_LOSS_FLAGS,
)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Config):
    """Model."""

    num_layers: int = flag("Transformer blocks.", at_least=1, at_most=10_000)
    hidden_size: int = flag("Width of the residual stream.", at_least=1, at_most=1 << 20)
    num_attention_heads: int = flag("Query heads.", at_least=1, at_most=1 << 16)
    ffn_hidden_size: int | None = flag(
        "Width of the MLP. Unset: 4 x hidden, or about 8/3 x hidden with --swiglu.",
        None,
        at_least=1,
        at_most=1 << 24,
    )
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
    position_embedding_type: Literal[
        "absolute", "learned_absolute", "rotary", "rope", "alibi", "none"
    ] = flag("How positions are encoded.", "absolute")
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
    use_rope_scaling: bool = flag("Slow the low rotary frequencies, as Llama 3.1 does.", False)
    rope_scaling_factor: float = flag("Slowdown under --use-rope-scaling.", 8.0, at_least=1)
    model_vocab_size: int | None = flag(
        "Ids that the model has, if more than its tokenizer. Unlike padding, they are trained.",
        None,
        at_least=1,
        below=1 << 31,
    )
    make_vocab_size_divisible_by: int = flag(
        "Pad each rank's part of the vocabulary to a multiple of this, for speed.",
        128,
        at_least=1,
        at_most=1 << 24,
    )
    pad_vocab_size_to: int | None = flag(
        "Pad the vocabulary to exactly this size.", None, at_least=1, at_most=1 << 31
    )
    activation: Literal["gelu", "relu", "silu"] = flag("An ungated MLP's activation.", "gelu")
    squared_relu: bool = flag("Use the square of ReLU as an ungated MLP's activation.", False)
    glu_activation: Literal["geglu", "liglu", "reglu", "swiglu"] | None = flag(
        "Use a gated MLP of this kind.", None
    )
    swiglu: bool = flag("A SwiGLU MLP of Llama's default width.", False)
    no_bias_gelu_fusion: bool = flag("Use the erf form of GELU, not the tanh form.", False)
    openai_gelu: bool = flag("Keep GELU's tanh form under --no-bias-gelu-fusion.", False)
    normalization: Literal["LayerNorm", "RMSNorm"] = flag("Kind of norm.", "LayerNorm")
    layernorm_epsilon: float = flag(
        "Added to a norm's variance.", 1e-5, aliases=("--norm-epsilon",), above=0
    )
    apply_layernorm_1p: bool = flag(
        "Store each norm's gain minus one, which 16 bits hold more exactly.", False
    )
    qk_layernorm: bool = flag("Normalise each query and key head, before its rotation.", False)
    embed_layernorm: bool = flag("Normalise the word embeddings.", False)
    apply_residual_connection_post_layernorm: bool = flag(
        "Start skip connections after the norm.", False
    )
    parallel_residual: bool = flag(
        "Give the MLP the block's input, not attention's output, as GPT-NeoX does.", False
    )
    disable_bias_linear: bool = flag("Give linear layers no biases.", False)
    add_qkv_bias: bool = flag("Keep the QKV bias under --disable-bias-linear.", False)
    untie_embeddings_and_output_weights: bool = flag("Give the head its own weight.", False)
    attention_dropout: float = flag("Dropout of attention weights.", 0.1, at_least=0, below=1)
    hidden_dropout: float = flag("Dropout of embeddings and branches.", 0.1, at_least=0, below=1)
    use_z_loss: bool = flag(
        "Add the z-loss, 0.0001 x logsumexp(logits)^2, to each token's loss in pretraining.", False
    )
    z_loss_strength: float | None = flag(
        "Add the z-loss with this factor in place of 0.0001, also without --use-z-loss.",
        None,
        at_least=0,
    )
    init_method_std: float = flag("Standard deviation of initial weights.", 0.02, above=0)

    @classmethod
    def from_stored(cls, flags: Mapping[str, Any]) -> Self:
        """The model that a checkpoint's flags describe. Flags that it lacks take their defaults."""
        return cls(**{each.name: flags[each.name] for each in fields(cls) if each.name in flags})

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def query_groups(self) -> int:
        return self.num_query_groups if self.group_query_attention else self.num_attention_heads

    @cached_property
    def windows(self) -> tuple[int | None, ...]:
        """For each layer, the number of keys that a query sees. None is all before it."""
        text, layers = "-1,0" if self.window_size is None else self.window_size, self.num_layers
        if not (match := re.fullmatch(r"[(\s]*(-1|\d{1,9})\s*,\s*0[)\s]*", text)):
            raise UserError(f"--window-size is {text!r}. For a window of W tokens, write W-1,0.")
        skip = self.window_attn_skip_freq
        pattern = (
            [1] * layers if skip is None else layer_pattern("--window-attn-skip-freq", skip, layers)
        )
        if isinstance(pattern, int):
            pattern = [number % pattern for number in range(1, layers + 1)]
        return tuple(int(match[1]) + 1 or None if has_one else None for has_one in pattern)

    @property
    def ffn_size(self) -> int:
        if self.ffn_hidden_size:
            return self.ffn_hidden_size
        return 8 * self.hidden_size // 3 // 64 * 64 if self.swiglu else 4 * self.hidden_size

    @property
    def gate(self) -> str | None:
        return "swiglu" if self.swiglu else self.glu_activation

    @property
    def nonlinearity(self) -> Nonlinearity:
        if self.gate:
            return _GATE_FUNCTIONS[self.gate]
        if self.squared_relu:
            return "squared_relu"
        if self.activation != "gelu":
            return self.activation
        return "gelu_erf" if self.no_bias_gelu_fusion and not self.openai_gelu else "gelu_tanh"

    @property
    def positions(self) -> str:
        return _POSITION_SYNONYMS.get(self.position_embedding_type, self.position_embedding_type)

    @property
    def rotary_channels(self) -> int:
        return int(self.head_size * self.rotary_percent) if self.positions == "rotary" else 0

    @property
    def rotary_stretch(self) -> float:
        return self.rope_scaling_factor if self.use_rope_scaling else 1

    @property
    def has_qkv_bias(self) -> bool:
        return self.add_qkv_bias or not self.disable_bias_linear

    @property
    def output_std(self) -> float:
        """The initial standard deviation of the linears that write to the residual stream."""
        return self.init_method_std / math.sqrt(2 * self.num_layers)

    @property
    def z_loss(self) -> float:
        """The factor of the squared log-sum-exp in a token's loss."""
        if self.z_loss_strength is None:
            return _Z_LOSS_STRENGTH * self.use_z_loss
        return self.z_loss_strength

    def canonical(self) -> dict[str, Any]:
        """The flags that make this model, in one spelling, without those that it ignores."""
        flags = {
            "position_embedding_type": self.positions,
            **nonlinearity_flags(self.nonlinearity, self.gate is not None),
            "ffn_hidden_size": self.ffn_size,
            "kv_channels": self.head_size,
            "group_query_attention": True,
            "num_query_groups": self.query_groups,
            "add_qkv_bias": self.add_qkv_bias and self.disable_bias_linear,
        }
        idle = {*self._idle_fields(), *_NOT_CANONICAL}
        return flags | {k: v for k, v in self.flags() if k not in idle and k not in flags}

    def architecture(self) -> dict[str, object]:
        """What gives trained weights their meaning, whichever flags spelt it."""
        learned = self.positions == "absolute"
        return {
            "--num-layers": self.num_layers,
            "--hidden-size": self.hidden_size,
            "--num-attention-heads": self.num_attention_heads,
            "--glu-activation": self.gate,
            "--squared-relu": self.squared_relu,
            "--activation": None if self.gate or self.squared_relu else self.activation,
            "--ffn-hidden-size": self.ffn_size,
            "--kv-channels": self.head_size,
            "--num-query-groups": self.query_groups,
            "--position-embedding-type": self.positions,
            "--max-position-embeddings": self.max_position_embeddings if learned else None,
            "--position-offset": self.position_offset if learned else None,
            "--rotary-percent": self.rotary_percent if self.rotary_channels else None,
            "--rotary-interleaved": self.rotary_interleaved and self.positions == "rotary",
            "--normalization": self.normalization,
            "--apply-layernorm-1p": self.apply_layernorm_1p,
            "--qk-layernorm": self.qk_layernorm,
            "--embed-layernorm": self.embed_layernorm,
            "--apply-residual-connection-post-layernorm": (
                self.apply_residual_connection_post_layernorm
            ),
            "--parallel-residual": self.parallel_residual,
            "--disable-bias-linear": self.disable_bias_linear,
            "--add-qkv-bias": self.add_qkv_bias and self.disable_bias_linear,
            "--untie-embeddings-and-output-weights": self.untie_embeddings_and_output_weights,
        }

    def vocab_rows(self, tokenizer_size: int) -> int:
        return max(tokenizer_size, self.model_vocab_size or 0)

    def padded_vocab_size(self, tokenizer_size: int, tensor_size: int) -> int:
        vocab_size, padded = self.vocab_rows(tokenizer_size), self.pad_vocab_size_to
        if padded is None:
            return round_up(vocab_size, self.make_vocab_size_divisible_by * tensor_size)
        multiple = math.lcm(self.make_vocab_size_divisible_by, tensor_size)
        if padded < vocab_size or padded % multiple:
            raise UserError(
                f"--pad-vocab-size-to {padded} must hold the {vocab_size} tokens and be a multiple "
                f"of {multiple}. {round_up(max(padded, vocab_size), multiple)} would work."
            )
        return padded

    def check(self) -> None:
        heads, _ = self.num_attention_heads, self.windows
        if self.kv_channels is None and self.hidden_size % heads:
            raise UserError(
                f"--num-attention-heads {heads} does not divide --hidden-size {self.hidden_size}. "
                f"{nearest_divisor(self.hidden_size, heads)} heads would work."
            )
        if heads % self.query_groups:
            raise UserError(
                f"--num-query-groups {self.query_groups} does not divide --num-attention-heads "
                f"{heads}. {nearest_divisor(heads, self.query_groups)} groups would work."
            )
        if self.swiglu and self.glu_activation not in (None, "swiglu"):
            self.at_most_one("swiglu", "glu_activation")
        for other in "swiglu", "glu_activation", "activation":
            self.at_most_one("squared_relu", other)
        self.at_most_one("parallel_residual", "apply_residual_connection_post_layernorm")
        if self.ffn_size == 0:
            raise UserError("--swiglu rounds so small an MLP down to 0. Set --ffn-hidden-size.")
        if self.positions == "absolute" and self.max_position_embeddings is None:
            raise UserError("add --max-position-embeddings, at least as large as --seq-length.")
        if self.positions == "rotary" and (self.rotary_channels % 2 or not self.rotary_channels):
            raise UserError(
                f"rotary positions turn pairs of channels, but --rotary-percent "
                f"{self.rotary_percent} of a head of {self.head_size} is {self.rotary_channels}. "
                "Change it or --kv-channels to make that even."
            )

    def check_split(self, tensor_size: int) -> None:
        """Refuse a tensor-parallel size that would cut through a head or an MLP column."""
        sizes = {
            "--num-attention-heads": self.num_attention_heads,
            "--num-query-groups": self.query_groups,
            "--ffn-hidden-size": self.ffn_size,
        }
        for name, size in sizes.items():
            if size % tensor_size:
                fitting = nearest_divisor(math.gcd(*sizes.values()), tensor_size)
                raise UserError(
                    f"--tensor-model-parallel-size {tensor_size} does not divide {name} {size}. "
                    f"--tensor-model-parallel-size {fitting} would work."
                )

    def unused_flags(self) -> list[str]:
        return self.set_flags(*self._idle_fields())

    def _idle_fields(self) -> list[str]:
        names = []
        if not self.group_query_attention:
            names += ["num_query_groups"]
        if self.positions != "rotary":
            names += ["rotary_base", "rotary_percent", "rotary_interleaved", "use_rope_scaling"]
        if self.positions != "rotary" or not self.use_rope_scaling:
            names += ["rope_scaling_factor"]
        if self.positions != "absolute":
            names += ["position_offset"]
        if self.window_size is None:
            names += ["window_attn_skip_freq"]
        if self.gate:
            names += ["activation"]
        if self.gate or self.squared_relu or self.activation != "gelu":
            names += ["no_bias_gelu_fusion", "openai_gelu"]
        return names


def nonlinearity_flags(function: Nonlinearity, is_gated: bool) -> dict[str, Any]:
    gate = next((name for name, each in _GATE_FUNCTIONS.items() if each == function), None)
    if (gate is None) if is_gated else (function == "identity"):
        raise UserError(f"an MLP {'with' if is_gated else 'without'} a gate cannot use {function}.")
    return {
        "glu_activation": gate if is_gated else None,
        "activation": function if not is_gated and function in ("relu", "silu") else "gelu",
        "squared_relu": function == "squared_relu",
        "no_bias_gelu_fusion": not is_gated and function == "gelu_erf",
    }
