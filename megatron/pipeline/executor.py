"""Runs one rank's program of any schedule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import record_function

from megatron.model.batch import MicroBatch
from megatron.parallel.group import Group, Wait, no_wait
from megatron.parallel.residual import ResidualStream
from megatron.pipeline.actions import Action, Instruction, Receive, Send
from megatron.pipeline.loss import LossLayer, Readout
from megatron.pipeline.lowering import lower_rank
from megatron.pipeline.schedules import Schedule
from megatron.pipeline.stage import Stage


class _Mailbox:
    """The inputs of actions yet to run, whether made on this rank or still on their way."""

    def __init__(self, pipe: Group) -> None:
        self._pipe = pipe
        self._inputs: dict[Action, tuple[Tensor, Wait]] = {}
        self._sending: dict[int, Wait] = {}

    def put(self, consumer: Action, tensor: Tensor) -> None:
        self._inputs[consumer] = tensor, no_wait

    def take(self, consumer: Action) -> Tensor:
        tensor, wait = self._inputs.pop(consumer)
        wait()
        return tensor

    def receive(self, message: Receive, buffer: Tensor) -> None:
        self._inputs[message.consumer] = buffer, self._pipe.start_receive(buffer, message.peer)

    def send(self, message: Send) -> None:
        # One send to each peer is in flight, so their buffers cannot pile up.
        self._sending.pop(message.peer, no_wait)()
        tensor = self.take(message.consumer).contiguous()
        self._sending[message.peer] = self._pipe.start_send(tensor, message.peer)

    def flush(self) -> None:
        for wait in self._sending.values():
            wait()


@dataclass(frozen=True)
class Executor:
    """One rank's stages, and the loop that takes micro-batches through them."""

    schedule: Schedule
    pp_group: Group
    #: This rank's, by number.
    stages: Mapping[int, Stage]
    #: On the rank of the last stage.
    loss: LossLayer | None
    #: What passes between stages.
    residual: ResidualStream
    hidden_size: int
    dtype: torch.dtype

    def run(
        self,
        batches: Sequence[MicroBatch],
        grad_scale: Tensor | None,
        readout: Readout | None = None,
    ) -> list[Tensor]:
        """Runs all passes, and returns this rank's losses. It trains if given their `grad_scale`.

        A `readout` takes the place of the loss.
        """
        program = lower_rank(
            self.schedule, self.pp_group.rank, len(batches), grad_scale is not None
        )
        mailbox, losses = _Mailbox(self.pp_group), []
        with torch.set_grad_enabled(grad_scale is not None):
            for each, upcoming in zip(program, self._upcoming(program), strict=True):
                self.pp_group.heartbeat.beat()
                if isinstance(each, Receive):
                    mailbox.receive(each, self.buffer(batches[each.consumer.micro_batch]))
                elif isinstance(each, Send):
                    mailbox.send(each)
                elif each.kind == "W":
                    self._weight_gradients(each)
                elif each.kind == "B":
                    self._backward(each, mailbox, upcoming)
                else:
                    losses += self._forward(
                        each, batches[each.micro_batch], mailbox, upcoming, grad_scale, readout
                    )
        mailbox.flush()
        return losses

    @record_function("forward")
    def _forward(
        self,
        action: Action,
        batch: MicroBatch,
        mailbox: _Mailbox,
        upcoming: list[int],
        grad_scale: Tensor | None,
        readout: Readout | None,
    ) -> list[Tensor]:
        stage, number = self.stages[action.stage], action.micro_batch
        x = mailbox.take(action) if action.stage else batch.tokens
        if consumer := action.feeds(self.schedule.stages):
            mailbox.put(consumer, stage.forward(number, x, batch, upcoming))
            return []
        assert self.loss is not None
        x = stage.forward(number, x, batch, self.loss.indexes)
        if readout:
            return [self.loss.read(x, batch, readout, upcoming)]
        loss, grad = self.loss(x, batch, grad_scale, upcoming)
        if grad is not None:
            mailbox.put(action._replace(kind="B"), grad)
        return [loss]

    @record_function("backward")
    def _backward(self, action: Action, mailbox: _Mailbox, upcoming: list[int]) -> None:
        grad = self.stages[action.stage].backward(
            action.micro_batch, mailbox.take(action), upcoming
        )
        if consumer := action.feeds(self.schedule.stages):
            assert grad is not None
            mailbox.put(consumer, grad)

    @record_function("weight-gradients")
    def _weight_gradients(self, action: Action) -> None:
        self.stages[action.stage].weight_gradients(action.micro_batch)

    def buffer(self, batch: MicroBatch) -> Tensor:
        """Room for what passes between stages. All have the micro-batch, so no shape is sent."""
        samples, length = batch.tokens.shape
        shape = samples, self.residual.held_length(length), self.hidden_size
        return batch.tokens.new_empty(shape, dtype=self.dtype)

    def _upcoming(self, program: list[Instruction]) -> list[list[int]]:
        """For each instruction, the next layers whose weights are needed after it."""
        needs: list[list[int]] = [[]]
        for each in reversed(program[1:]):
            own = (
                self.stages[each.stage].first_needed(each.kind) if isinstance(each, Action) else []
            )
            needs.append(own or needs[-1])
        return needs[::-1]
