"""The architecture, in the spellings of both Megatron-DeepSpeed and today's Megatron-LM."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from megatron.config.divisors import nearest_divisor, round_up
from megatron.config.errors import UserError
from megatron.config.experts import EXPERT_TRAINING_FLAGS, ExpertConfig
from megatron.config.fields import flag
from megatron.config.patterns import spelt_expert_layers, spelt_pattern, spelt_windows

Nonlinearity = Literal["gelu_tanh", "gelu_erf", "relu", "squared_relu", "silu", "identity"]

_GATE_FUNCTIONS: dict[str, Nonlinearity] = {
    "geglu": "gelu_erf",
    "geglu_tanh": "gelu_tanh",
    "liglu": "identity",
    "reglu": "relu",
    "swiglu": "silu",
}
#: Only pretraining obeys these. The strength of --use-z-loss is PaLM's.
Z_LOSS_FLAGS, _Z_LOSS_STRENGTH = ("use_z_loss", "z_loss_strength"), 1e-4
#: Flags that `canonical` omits: second spellings, and what trained weights do not depend on.
_NOT_CANONICAL = (
    "swiglu",
    "openai_gelu",
    "mscale",
    "mscale_all_dim",
    "rope_type",
    "init_method_std",
    "make_vocab_size_divisible_by",
    "pad_vocab_size_to",
    *Z_LOSS_FLAGS,
    *EXPERT_TRAINING_FLAGS,
)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ExpertConfig):
    """Model."""

    ffn_hidden_size: int | None = flag(
        "Width of the MLP. Unset: 4 x hidden, or about 8/3 x hidden with --swiglu.",
        None,
        at_least=1,
        at_most=1 << 24,
    )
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
    embedding_size: int | None = flag(
        "Width of the word embeddings, which are projected to the hidden size. Unset: hidden.",
        None,
        at_least=1,
        at_most=1 << 20,
    )
    scale_embeddings: bool = flag(
        "Multiply the word embeddings by sqrt(hidden size) on the way in, as Gemma does.", False
    )
    activation: Literal["gelu", "relu", "silu"] = flag("An ungated MLP's activation.", "gelu")
    squared_relu: bool = flag("Use the square of ReLU as an ungated MLP's activation.", False)
    glu_activation: Literal["geglu", "geglu_tanh", "liglu", "reglu", "swiglu"] | None = flag(
        "Use a gated MLP of this kind.", None
    )
    swiglu: bool = flag("A SwiGLU MLP of Llama's default width.", False)
    no_bias_gelu_fusion: bool = flag("Use the erf form of GELU, not the tanh form.", False)
    openai_gelu: bool = flag("Keep GELU's tanh form under --no-bias-gelu-fusion.", False)
    normalization: Literal["LayerNorm", "RMSNorm"] = flag("Kind of norm.", "LayerNorm")
    norm_position: Literal["pre", "sandwich", "reordered", "post"] = flag(
        "Where a branch f has its norms. pre: x + f(norm(x)). sandwich: x + norm(f(norm(x))). "
        "reordered: x + norm(f(x)). post: norm(x + f(x)), and the head has none.",
        "pre",
    )
    layernorm_epsilon: float = flag(
        "Added to a norm's variance.", 1e-5, aliases=("--norm-epsilon",), above=0
    )
    apply_layernorm_1p: bool = flag(
        "Store each norm's gain minus one, which 16 bits hold more exactly.", False
    )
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
    logit_soft_cap: float | None = flag(
        "Replace each logit s by C x tanh(s / C).", None, at_least=1e-3, at_most=1e6, metavar="C"
    )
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
        found = {each.name: flags[each.name] for each in fields(cls) if each.name in flags}
        found |= {name: tuple(value) for name, value in found.items() if isinstance(value, list)}
        return cls(**found)

    @property
    def word_size(self) -> int:
        """The width of the word embeddings, and of what the head reads."""
        return self.embedding_size or self.hidden_size

    @property
    def ffn_size(self) -> int:
        """The width of an MLP. If all blocks have experts, only a user's own layer asks for it."""
        if self.moe_ffn_hidden_size and all(self.expert_layers):
            return self.moe_ffn_hidden_size
        if self.ffn_hidden_size:
            return self.ffn_hidden_size
        return 8 * self.hidden_size // 3 // 64 * 64 if self.swiglu else 4 * self.hidden_size

    @property
    def expert_size(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn_size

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
        flags, idle = self._respelt(), {*self._idle_fields(), *_NOT_CANONICAL}
        return flags | {k: v for k, v in self.flags() if k not in idle and k not in flags}

    def canonical_under(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Its canonical flags, overridden by those that are `given`."""
        flags = self.canonical()
        if replaced := self.replaced_by(given):
            flags = {name: value for name, value in flags.items() if name not in replaced}
            flags["position_embedding_type"] = self.positions
        if "window_rotary_base" not in self._idle_fields():
            # Even if it equals the other base, it keeps a new base or scaling from its layers.
            flags["window_rotary_base"] = self.window_rotary_base
        return flags | dict(given)

    def with_layers(self, count: int) -> Self:
        """The same model with fewer blocks, in which its kinds of block take turns."""
        layers = zip(self.windows, self.unrotated, self.expert_layers, strict=True)
        kinds = sorted(dict.fromkeys(layers), key=lambda kind: not kind[2])
        windows, unrotated, mixed = zip(*(kinds[n % len(kinds)] for n in range(count)), strict=True)
        patterns: dict[str, Any] = spelt_windows(windows)
        patterns["moe_layer_freq"] = spelt_expert_layers(mixed) if self.experts else None
        return replace(
            self, num_layers=count, no_rope_freq=spelt_pattern(unrotated, True), **patterns
        )

    def architecture(self) -> dict[str, object]:
        return super().architecture() | {
            "--glu-activation": self.gate,
            "--squared-relu": self.squared_relu,
            "--activation": None if self.gate or self.squared_relu else self.activation,
            "--ffn-hidden-size": None if all(self.expert_layers) else self.ffn_size,
            "--moe-ffn-hidden-size": self.expert_size if self.experts else None,
            "--normalization": self.normalization,
            "--apply-layernorm-1p": self.apply_layernorm_1p,
            "--norm-position": self.norm_position,
            "--embedding-size": self.word_size,
            "--scale-embeddings": self.scale_embeddings,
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
        super().check()
        if self.swiglu and self.glu_activation not in (None, "swiglu"):
            self.at_most_one("swiglu", "glu_activation")
        for other in "swiglu", "glu_activation", "activation":
            self.at_most_one("squared_relu", other)
        self.at_most_one("multi_latent_attention", "add_qkv_bias")
        self.at_most_one("parallel_residual", "apply_residual_connection_post_layernorm")
        self.at_most_one("norm_position", "apply_residual_connection_post_layernorm")
        if self.norm_position == "post":
            self.at_most_one("norm_position", "parallel_residual")
        if self.ffn_size == 0:
            raise UserError("--swiglu rounds so small an MLP down to 0. Set --ffn-hidden-size.")

    def check_split(self, tensor_size: int) -> None:
        """Refuse a tensor-parallel size that would cut through a head or an MLP column."""
        sizes = {
            "--num-attention-heads": self.num_attention_heads,
            "--num-query-groups": self.query_groups,
        }
        if not all(self.expert_layers):
            sizes["--ffn-hidden-size"] = self.ffn_size
        if self.experts and (shared := self.moe_shared_expert_intermediate_size):
            sizes["--moe-shared-expert-intermediate-size"] = shared
        for name, size in sizes.items():
            if size % tensor_size:
                fitting = nearest_divisor(math.gcd(*sizes.values()), tensor_size)
                raise UserError(
                    f"--tensor-model-parallel-size {tensor_size} does not divide {name} {size}. "
                    f"--tensor-model-parallel-size {fitting} would work."
                )

    def check_expert_split(self, expert_size: int, expert_tensor_size: int) -> None:
        """Refuse an EP or ETP size that would cut through an expert or one of its columns."""
        for name, ranks, what, size in (
            ("model", expert_size, "--num-experts", self.experts),
            ("tensor", expert_tensor_size, "an expert's width", self.expert_size),
        ):
            if self.experts and size % ranks:
                raise UserError(
                    f"--expert-{name}-parallel-size {ranks} does not divide {what} {size}. "
                    f"--expert-{name}-parallel-size {math.gcd(size, ranks)} would work."
                )

    def unused_flags(self) -> list[str]:
        is_idle = (
            self.rope_scaling == "yarn" and self.rotary_scaling_factor == self.rotary_gain == 1
        )
        idle_yarn = ["YaRN at --rotary-scaling-factor 1"] * is_idle
        return self.set_flags(*self._idle_fields()) + idle_yarn

    def _respelt(self) -> dict[str, Any]:
        flags = super()._respelt()
        if self.multi_latent_attention and self.qk_layernorm:
            flags["latent_norm_epsilon"] = self.latent_norm_epsilon or self.layernorm_epsilon
        if self.experts:
            flags["moe_ffn_hidden_size"] = self.expert_size
        return flags | {
            **nonlinearity_flags(self.nonlinearity, self.gate is not None),
            "ffn_hidden_size": self.ffn_size,
            "add_qkv_bias": self.add_qkv_bias and self.disable_bias_linear,
            "embedding_size": None if self.word_size == self.hidden_size else self.word_size,
        }

    def _idle_fields(self) -> list[str]:
        names = super()._idle_fields()
        if self.ffn_hidden_size not in (None, self.ffn_size):
            names += ["ffn_hidden_size"]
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
