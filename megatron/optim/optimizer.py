"""From summed gradients to new weights: norm, overflow, clipping and update."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron import kernels
from megatron.config.optimizer import OptimizerConfig, PrecisionConfig
from megatron.optim.loss_scale import LossScale
from megatron.optim.master import MasterState
from megatron.optim.model_state import ModelState
from megatron.optim.rules import choose_rule
from megatron.parallel.weight import Piece
from megatron.parallel.world import World


class Measures(NamedTuple):
    """Of a global batch, and the same on every rank."""

    loss: float
    #: Unscaled, before clipping.
    grad_norm: float
    zeros: int | None

    @property
    def overflowed(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Optimizer:
    def __init__(
        self,
        state: ModelState,
        world: World,
        config: OptimizerConfig,
        precision: PrecisionConfig,
        ema_decay: float | None = None,
    ) -> None:
        self._state, self._world, self._config, self._precision = state, world, config, precision
        rule = choose_rule(config, world.device)
        self.masters = [
            MasterState(b, rule, config.optimizer_cpu_offload, ema_decay) for b in state.buckets
        ]
        self._trained = [master for master in self.masters if master.bucket.trainable]
        self.loss_scale = LossScale.initial(precision)
        self.updates = 0

    def measure(self, loss: Tensor, count_zeros: bool = False) -> Measures:
        """`loss` is this rank's term. This is the one place where a step waits for the device."""
        grads = [each.bucket.counted(each.bucket.owned_grads) for each in self._trained]
        terms = [loss.double(), self._sum_of_squares(grads)]
        if count_zeros:
            pieces = self._state.gradient_pieces()
            terms.append(
                self._sum(each.values.numel() - each.values.count_nonzero() for each in pieces)
            )
        total_loss, squares, *zeros = self._world.everyone.all_reduce(torch.stack(terms)).tolist()
        norm = math.sqrt(squares) / self.loss_scale.value
        return Measures(total_loss, norm, int(zeros[0]) if zeros else None)

    def step(self, measures: Measures, lr: float) -> None:
        """After an overflow only the loss scale changes."""
        config, factor = self._config, 1 / self.loss_scale.value
        self.loss_scale = self.loss_scale.after_step(self._precision, measures.overflowed)
        if measures.overflowed:
            return
        if config.clip_grad:
            factor *= min(1.0, config.clip_grad / (measures.grad_norm + 1e-6))
        self.updates += 1
        step = kernels.AdamStep(
            self.updates,
            lr,
            config.adam_beta1,
            config.adam_beta2,
            config.adam_eps,
            config.weight_decay,
            factor,
        )
        for master in self._trained:
            master.update(step)

    def weight_norm(self) -> float:
        self._state.settle()
        squares = self._sum_of_squares(each.bucket.counted(each.weights) for each in self.masters)
        return math.sqrt(self._world.everyone.all_reduce(squares.view(1)).item())

    def counted_pieces(self) -> Iterator[tuple[str, Piece]]:
        """(kind of state, piece): what this rank puts into a checkpoint."""
        self._state.settle()
        for master in self.masters:
            for kind, tensor in master.tensors().items():
                yield from ((kind, piece) for piece in master.bucket.counted_pieces(tensor))

    def owned_pieces(self) -> Iterator[tuple[str, Piece]]:
        """What this rank takes from one. Call `adopt_weights` after filling them."""
        self._state.settle()
        for master in self.masters:
            for kind, tensor in master.tensors().items():
                yield from ((kind, piece) for piece in master.bucket.owned_pieces(tensor))

    def adopt_weights(self, restarts_average: bool) -> None:
        for master in self.masters:
            if restarts_average:
                master.restart_average()
            master.adopt_weights()

    def _sum_of_squares(self, flats: Iterable[Tensor]) -> Tensor:
        return self._sum(kernels.body(flat).sum_of_squares(flat) for flat in flats if len(flat))

    def _sum(self, scalars: Iterable[Tensor]) -> Tensor:
        device = self._world.device
        terms = [scalar.to(device, torch.float64) for scalar in scalars]
        return torch.stack([torch.zeros((), dtype=torch.float64, device=device), *terms]).sum()
