"""The flags of a mixture of experts. `ModelConfig` builds on them."""

from collections.abc import Container
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, get_args

from megatron.config.divisors import nearest_divisor
from megatron.config.errors import UserError
from megatron.config.fields import flag
from megatron.config.latent import LatentConfig
from megatron.config.patterns import expert_layers, spelt_expert_layers

Balancing = Literal["aux_loss", "seq_aux_loss", "global_aux_loss", "none"]

#: These shape training alone, so trained weights do not depend on them.
EXPERT_TRAINING_FLAGS = (
    "moe_router_load_balancing_type",
    "moe_aux_loss_coeff",
    "moe_aux_loss_samples",
    "moe_z_loss_coeff",
    "moe_router_bias_update_rate",
    "moe_input_jitter_eps",
)


@dataclass(frozen=True, kw_only=True)
class ExpertConfig(LatentConfig):
    """Which blocks have experts, how tokens choose among them, and what keeps them balanced."""

    num_experts: int | None = flag(
        "Replace the MLP by a mixture of so many experts. 0 and 1 mean a dense model.",
        None,
        at_least=0,
        at_most=1 << 14,
    )
    moe_router_topk: int = flag("Experts that each token is sent to.", 2, at_least=1, at_most=256)
    moe_ffn_hidden_size: int | None = flag(
        "Width of an expert. Unset: that of the MLP.", None, at_least=1, at_most=1 << 24
    )
    moe_layer_freq: str | None = flag(
        "Give experts only to every Nth block, starting with the first. Or a list like "
        "[0]*3+[1]*58, with 1 for each block that has them.",
        None,
        metavar="N",
    )
    moe_shared_expert_intermediate_size: int | None = flag(
        "Add an MLP of this width that every token passes through.",
        None,
        at_least=1,
        at_most=1 << 24,
    )
    moe_shared_expert_gate: bool = flag(
        "Multiply the shared expert's output by a learned sigmoid of the token.", False
    )
    moe_router_score_function: Literal["softmax", "sigmoid", "sqrtsoftplus"] = flag(
        "How the router's logits become scores. The chosen ones are scaled to sum to 1.", "softmax"
    )
    moe_router_pre_softmax: bool = flag(
        "Take the router's softmax over all experts, so that the chosen sum to less than 1.", False
    )
    moe_router_topk_scaling_factor: float | None = flag(
        "Multiply the chosen experts' weights by this.", None, above=0
    )
    moe_router_num_groups: int | None = flag(
        "Cut the experts into so many groups, for --moe-router-group-topk.", None, at_least=1
    )
    moe_router_group_topk: int | None = flag(
        "Choose a token's experts within its best so many groups.", None, at_least=1
    )
    moe_router_enable_expert_bias: bool = flag(
        "Choose by score plus a bias, which each step moves towards equal loads.", False
    )
    moe_router_bias_update_rate: float = flag("The expert bias's step.", 1e-3, at_least=0)
    moe_router_load_balancing_type: tuple[Balancing, ...] = flag(
        "The tokens that a balancing loss spreads over the experts. aux_loss: those of "
        "--moe-aux-loss-samples samples. seq_aux_loss: of each sample. global_aux_loss: of the "
        "global batch, by the last step's loads.",
        ("aux_loss",),
    )
    moe_aux_loss_coeff: tuple[float, ...] = flag(
        "The factor of each --moe-router-load-balancing-type, such as 0.01.", (0.0,)
    )
    moe_aux_loss_samples: int = flag(
        "The consecutive samples that aux_loss balances together. It divides the micro-batch size.",
        1,
        at_least=1,
    )
    moe_z_loss_coeff: float | None = flag(
        "Add this times logsumexp(router's logits)^2 to each token's loss.", None, at_least=0
    )
    moe_input_jitter_eps: float | None = flag(
        "In training, multiply the router's input by noise within 1 - EPS and 1 + EPS.",
        None,
        at_least=0,
        below=1,
        metavar="EPS",
    )

    @cached_property
    def expert_layers(self) -> tuple[bool, ...]:
        """For each block, whether it has experts."""
        marks = expert_layers(self.moe_layer_freq, self.num_layers)
        return marks if (self.num_experts or 0) > 1 else (False,) * self.num_layers

    @property
    def experts(self) -> int:
        """How many a block with experts has. A dense model has none."""
        return (self.num_experts or 0) * any(self.expert_layers)

    @property
    def expert_groups(self) -> tuple[int, int] | None:
        """The number of groups, and how many of them a token may use, if that is fewer."""
        groups, best = self.moe_router_num_groups, self.moe_router_group_topk
        return (groups, best) if groups and best and best < groups else None

    @property
    def balancing(self) -> dict[Balancing, float]:
        """The factor of each balancing loss that is on."""
        kinds, factors = self.moe_router_load_balancing_type, self.moe_aux_loss_coeff
        pairs = zip(kinds, factors, strict=False)
        return {kind: factor for kind, factor in pairs if factor and kind != "none"}

    @property
    def balanced_samples(self) -> int:
        """A micro-batch must hold a multiple of so many samples."""
        return self.moe_aux_loss_samples if self.experts and "aux_loss" in self.balancing else 1

    def balancing_notices(self, micro_batch_size: int, given: Container[str]) -> list[str]:
        """Where the balancing losses differ from Megatron's, which depend on the layout."""
        notices, has_chosen = [], "moe_aux_loss_samples" in given
        if "aux_loss" in self.balancing and micro_batch_size > 1 and not has_chosen:
            notices.append(
                "aux_loss balances each sample alone. To balance a micro-batch as Megatron does, "
                f"add --moe-aux-loss-samples {micro_batch_size}. A value of 1 hides this notice."
            )
        if "global_aux_loss" in self.balancing:
            notices.append(
                "global_aux_loss goes by the last step's loads, under any layout. Megatron's goes "
                "by those of the step's micro-batches so far."
            )
        return notices

    def architecture(self) -> dict[str, object]:
        shared = self.experts and self.moe_shared_expert_intermediate_size
        return super().architecture() | {
            "--num-experts": self.experts or None,
            "--moe-layer-freq": spelt_expert_layers(self.expert_layers) if self.experts else None,
            "--moe-shared-expert-intermediate-size": shared or None,
            "--moe-shared-expert-gate": bool(shared) and self.moe_shared_expert_gate,
        }

    def check(self) -> None:
        super().check()
        if self.experts:
            self._check_routing()
            self._check_groups()
            self._check_balancing()

    def _check_routing(self) -> None:
        top, is_softmax = self.moe_router_topk, self.moe_router_score_function == "softmax"
        if top > self.experts:
            raise UserError(f"--moe-router-topk {top} is above --num-experts. Lower it.")
        if top == 1 and is_softmax and not self.moe_router_pre_softmax:
            raise UserError(
                "a softmax over one chosen expert is always 1, so the router would not learn. "
                "Add --moe-router-pre-softmax to --moe-router-topk 1."
            )
        if self.moe_router_enable_expert_bias and is_softmax:
            raise UserError(
                "--moe-router-enable-expert-bias needs scores that do not depend on each other. "
                "Add --moe-router-score-function sigmoid."
            )

    def _check_groups(self) -> None:
        groups, best = self.moe_router_num_groups, self.moe_router_group_topk
        if not best:
            return
        if not groups or best > groups:
            raise UserError(
                f"--moe-router-group-topk {best} needs --moe-router-num-groups {best} or more."
            )
        if self.experts % groups:
            raise UserError(
                f"--moe-router-num-groups {groups} does not divide --num-experts {self.experts}. "
                f"{nearest_divisor(self.experts, groups)} groups would work."
            )
        if not best <= self.moe_router_topk <= (most := best * self.experts // groups):
            raise UserError(
                f"with --moe-router-group-topk {best}, --moe-router-topk must be from {best} to "
                f"{most}. Change one of them."
            )

    def _check_balancing(self) -> None:
        kinds, factors = self.moe_router_load_balancing_type, self.moe_aux_loss_coeff
        for kind in (each for each in kinds if each not in get_args(Balancing)):
            raise UserError(
                f"--moe-router-load-balancing-type is {kind}, but must be among "
                f"{', '.join(get_args(Balancing))}. Megatron's others depend on the layout."
            )
        is_paired = len(kinds) == len(set(kinds)) == len(factors) or not any(factors)
        if not (is_paired and all(0 <= factor < float("inf") for factor in factors)):
            raise UserError(
                "--moe-aux-loss-coeff needs one factor of at least 0 for each value of "
                "--moe-router-load-balancing-type, and those must differ."
            )

    def _respelt(self) -> dict[str, Any]:
        groups, best = self.expert_groups or (None, None)
        own = {
            "moe_router_num_groups": groups,
            "moe_router_group_topk": best,
            "moe_layer_freq": spelt_expert_layers(self.expert_layers),
            "moe_router_topk_scaling_factor": self.moe_router_topk_scaling_factor or 1.0,
        }
        return super()._respelt() | (own if self.experts else {})

    def _idle_fields(self) -> list[str]:
        if not self.experts:
            return [*super()._idle_fields(), *EXPERT_FLAGS]
        idle = {
            "moe_shared_expert_gate": not self.moe_shared_expert_intermediate_size,
            "moe_router_pre_softmax": self.moe_router_score_function != "softmax",
            "moe_router_num_groups": not self.moe_router_group_topk,
            "moe_router_bias_update_rate": not self.moe_router_enable_expert_bias,
            "moe_router_load_balancing_type": not self.balancing
            and self.moe_router_load_balancing_type != ("none",),
            "moe_aux_loss_coeff": not self.balancing,
            "moe_aux_loss_samples": "aux_loss" not in self.balancing,
        }
        return [*super()._idle_fields(), *(name for name, is_idle in idle.items() if is_idle)]


EXPERT_FLAGS = tuple(
    each.name for each in fields(ExpertConfig) if each.name.startswith(("num_experts", "moe_"))
)
