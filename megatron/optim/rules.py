"""Update rules, which work on flat float32 state, and the choice of one for each role."""

import importlib
import re
import typing
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from megatron import kernels
from megatron.config.errors import UserError
from megatron.config.optimizer import OptimizerConfig
from megatron.config.own_code import load_object
from megatron.parallel.weight import Role

#: A checkpoint's own kinds of state, beside those of the update rules.
WEIGHT, AVERAGE, BUFFER = "weight", "ema", "buffer"


class UpdateStep(NamedTuple):
    """The scalars of one update of one group of weights."""

    #: Counted from 1, without the steps that overflowed.
    number: int
    lr: float
    weight_decay: float
    #: Undoes the loss scale and applies clipping.
    grad_factor: float = 1


class FusedRule(ABC):
    """An update that unscales the gradients and rounds the new weights in the same pass."""

    #: The names of its state. Each is float32, starts at zero, and has one value a weight.
    state: tuple[str, ...] = ()

    @abstractmethod
    def apply(
        self,
        master: Tensor,
        grad: Tensor,
        state: list[Tensor],
        rounded: Tensor | None,
        step: UpdateStep,
    ) -> None:
        """Changes `master` and `state` in place, and copies the new weights to `rounded`."""


class UpdateRule(FusedRule):
    """An elementwise update. ZeRO cuts the weights anywhere, so it must treat each value alone."""

    @abstractmethod
    def update(self, weights: Tensor, grad: Tensor, state: list[Tensor], step: UpdateStep) -> None:
        """Changes `weights` and `state` in place. `grad` is a copy, unscaled and clipped."""

    def apply(
        self,
        master: Tensor,
        grad: Tensor,
        state: list[Tensor],
        rounded: Tensor | None,
        step: UpdateStep,
    ) -> None:
        grad = grad.to(torch.float32, copy=True).mul_(step.grad_factor)
        result: object = self.update(master, grad, state, step)
        if result is not None and result is not master:
            raise UserError(
                f"{type(self).__name__}.update returns a value. Change `weights` in place."
            )
        if rounded is not None:
            rounded.copy_(master)


class AdamW(FusedRule):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), in one kernel."""

    state = "exp_avg", "exp_avg_sq"

    def __init__(self, config: OptimizerConfig) -> None:
        self._constants = config.adam_beta1, config.adam_beta2, config.adam_eps

    def apply(
        self,
        master: Tensor,
        grad: Tensor,
        state: list[Tensor],
        rounded: Tensor | None,
        step: UpdateStep,
    ) -> None:
        scalars = kernels.AdamStep(*step[:2], *self._constants, *step[2:])
        kernels.backend(master).adamw(master, grad, *state, rounded, scalars)


class Muon(FusedRule):
    """The two elementwise halves of Muon. Between them, `optim.muon` orthogonalises."""

    #: It is the same average as Adam's first moment, so a run can go on from AdamW's.
    state = ("exp_avg",)

    def __init__(self, config: OptimizerConfig) -> None:
        self._momentum, self._looks_ahead = config.muon_momentum, config.muon_nesterov

    def accumulate(
        self,
        master: Tensor,
        grad: Tensor,
        state: list[Tensor],
        direction: Tensor | None,
        step: UpdateStep,
    ) -> None:
        """Adds the gradient to the momentum, and writes what is to be orthogonalised."""
        assert direction is not None
        (momentum,), grad = state, grad.float() * step.grad_factor
        momentum.lerp_(grad, 1 - self._momentum)
        direction.copy_(grad.lerp_(momentum, self._momentum) if self._looks_ahead else momentum)

    def apply(
        self,
        master: Tensor,
        grad: Tensor,
        state: list[Tensor],
        rounded: Tensor | None,
        step: UpdateStep,
    ) -> None:
        """`grad` is the orthogonalised direction."""
        master.mul_(1 - step.lr * step.weight_decay).sub_(grad, alpha=step.lr)
        if rounded is not None:
            rounded.copy_(master)


class SGD(UpdateRule):
    """SGD with momentum, and with weight decay as part of the gradient, like `torch.optim.SGD`."""

    state = ("momentum",)

    def __init__(self, config: OptimizerConfig) -> None:
        self._momentum = config.sgd_momentum

    def update(self, weights: Tensor, grad: Tensor, state: list[Tensor], step: UpdateStep) -> None:
        (velocity,) = state
        velocity.mul_(self._momentum).add_(grad).add_(weights, alpha=step.weight_decay)
        weights.sub_(velocity, alpha=step.lr)


class ApexAdamW(UpdateRule):
    """NVIDIA Apex's FusedAdam, run on our state so that checkpoints stay the same."""

    state = AdamW.state

    def __init__(self, config: OptimizerConfig) -> None:
        self._constants = {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_eps}

    def update(self, weights: Tensor, grad: Tensor, state: list[Tensor], step: UpdateStep) -> None:
        weight = weights.detach()
        weight.grad = grad
        adam = importlib.import_module("apex.optimizers").FusedAdam(
            [weight],
            lr=step.lr,
            weight_decay=step.weight_decay,
            adam_w_mode=True,
            **self._constants,
        )
        adam.param_groups[0]["step"] = step.number - 1
        adam.state[weight] = dict(zip(self.state, state, strict=True))
        adam.step()


@dataclass(frozen=True)
class ParamGroup:
    """How the weights of one role are updated. What is None is as the flags say."""

    rule: FusedRule | None = None
    #: Their learning rate over that of the schedule.
    lr_factor: float = 1
    weight_decay: float | None = None


def param_groups(config: OptimizerConfig) -> dict[Role, ParamGroup]:
    """Each role's group, with nothing left as None. By default vectors do not decay."""
    adam = ApexAdamW if config.optimizer_backend == "apex" else AdamW
    rule = (SGD if config.optimizer == "sgd" else adam)(config)
    rules = {"matrix": Muon(config)} if config.optimizer == "muon" else {}
    own = _own_groups(config.param_groups)
    groups = {}
    for role in typing.get_args(Role):
        group, decay = own.get(role, ParamGroup()), config.weight_decay * (role != "vector")
        decay = decay if group.weight_decay is None else group.weight_decay
        groups[role] = replace(group, rule=group.rule or rules.get(role, rule), weight_decay=decay)
    return groups


def check_rules(config: OptimizerConfig, device: torch.device) -> None:
    """Refuses update rules that cannot run here, or would not."""
    groups = param_groups(config)
    if config.optimizer == "muon" and not isinstance(groups["matrix"].rule, Muon):
        raise UserError(
            f"--optimizer muon is for the matrices, but --param-groups {config.param_groups} gives "
            "them another rule. Drop that rule, or --optimizer muon."
        )
    if any(isinstance(group.rule, ApexAdamW) for group in groups.values()):
        try:
            importlib.import_module("apex.optimizers")
            importlib.import_module("amp_C")
        except ImportError:
            raise UserError(
                "--optimizer-backend apex needs NVIDIA Apex with its CUDA extensions. Build it "
                "from https://github.com/NVIDIA/apex (the `apex` on PyPI is something else), or "
                "drop the flag."
            ) from None
        if device.type != "cuda":
            raise UserError("--optimizer-backend apex runs only on GPUs. Drop the flag.")


def _own_groups(reference: str | None) -> Mapping[str, ParamGroup]:
    groups = load_object("--param-groups", reference) if reference else {}
    roles = typing.get_args(Role)
    if not isinstance(groups, Mapping) or not all(
        role in roles and isinstance(group, ParamGroup) and isinstance(group.rule, FusedRule | None)
        for role, group in groups.items()
    ):
        raise UserError(
            f"--param-groups {reference} must be a dict from roles ({', '.join(roles)}) to "
            "megatron.ParamGroup, each with an instance of megatron.UpdateRule as its rule."
        )
    for state in (group.rule.state for group in groups.values() if group.rule):
        names = set() if isinstance(state, str) else set(state) - {WEIGHT, AVERAGE, BUFFER}
        if len(names) < len(state) or not all(re.fullmatch(r"\w+", name) for name in names):
            raise UserError(
                f"a rule of --param-groups has the state {state!r}. Make that a tuple of distinct "
                f"words, other than {WEIGHT}, {AVERAGE} and {BUFFER}."
            )
    return groups
