"""Update rules over flat float32 state."""

import importlib
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from megatron import kernels
from megatron.config.errors import UserError
from megatron.config.optimizer import OptimizerConfig


class UpdateRule(Protocol):
    #: The names of its state, which has one value for each weight.
    moments: ClassVar[tuple[str, ...]]

    def update(
        self,
        master: Tensor,
        grad: Tensor,
        moments: list[Tensor],
        rounded: Tensor | None,
        step: kernels.AdamStep,
    ) -> None:
        """Change `master` and `moments` in place, and copy the new weights to `rounded`."""


def choose_rule(config: OptimizerConfig, device: torch.device) -> UpdateRule:
    if config.optimizer == "sgd":
        return Sgd(config.sgd_momentum)
    if config.optimizer_backend == "apex":
        return ApexAdamW(device)
    return AdamW()


class AdamW:
    moments: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")

    def update(
        self,
        master: Tensor,
        grad: Tensor,
        moments: list[Tensor],
        rounded: Tensor | None,
        step: kernels.AdamStep,
    ) -> None:
        kernels.backend(master).adamw(master, grad, *moments, rounded, step)


class Sgd:
    """With momentum, and weight decay as part of the gradient, like `torch.optim.SGD`."""

    moments: ClassVar[tuple[str, ...]] = ("momentum",)

    def __init__(self, momentum: float) -> None:
        self._momentum = momentum

    def update(
        self,
        master: Tensor,
        grad: Tensor,
        moments: list[Tensor],
        rounded: Tensor | None,
        step: kernels.AdamStep,
    ) -> None:
        (velocity,) = moments
        velocity.mul_(self._momentum).add_(grad, alpha=step.grad_factor)
        velocity.add_(master, alpha=step.weight_decay)
        master.sub_(velocity, alpha=step.lr)
        if rounded is not None:
            rounded.copy_(master)


class ApexAdamW:
    """NVIDIA Apex's FusedAdam, run on our state so that checkpoints stay the same."""

    moments: ClassVar[tuple[str, ...]] = AdamW.moments

    def __init__(self, device: torch.device) -> None:
        try:
            self._fused_adam = importlib.import_module("apex.optimizers").FusedAdam
            importlib.import_module("amp_C")
        except ImportError:
            raise UserError(
                "--optimizer-backend apex needs NVIDIA Apex with its CUDA extensions. Build it "
                "from https://github.com/NVIDIA/apex (the `apex` on PyPI is something else), or "
                "drop the flag."
            ) from None
        if device.type != "cuda":
            raise UserError("--optimizer-backend apex runs only on GPUs. Drop the flag.")

    def update(
        self,
        master: Tensor,
        grad: Tensor,
        moments: list[Tensor],
        rounded: Tensor | None,
        step: kernels.AdamStep,
    ) -> None:
        weight = master.detach()
        weight.grad = grad.float() * step.grad_factor
        adam = self._fused_adam(
            [weight],
            lr=step.lr,
            betas=(step.beta1, step.beta2),
            eps=step.eps,
            weight_decay=step.weight_decay,
            adam_w_mode=True,
        )
        adam.param_groups[0]["step"] = step.number - 1
        adam.state[weight] = dict(zip(self.moments, moments, strict=True))
        adam.step()
        if rounded is not None:
            rounded.copy_(master)
