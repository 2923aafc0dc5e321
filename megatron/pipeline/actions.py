"""The instructions of a pipeline rank's program."""

from typing import Literal, NamedTuple

#: Forward; backward; and, where a schedule splits it off from backward, the weights' gradients.
Pass = Literal["F", "B", "W"]


class Action(NamedTuple):
    """One pass of one micro-batch through one stage."""

    kind: Pass
    #: Stages are numbered along the model. A rank may hold several.
    stage: int
    micro_batch: int

    def feeds(self, stages: int) -> "Action | None":
        """The action on a neighbouring stage that takes this one's result."""
        if self.kind == "F" and self.stage + 1 < stages:
            return self._replace(stage=self.stage + 1)
        if self.kind == "B" and self.stage > 0:
            return self._replace(stage=self.stage - 1)
        return None


class Send(NamedTuple):
    """Start sending the input of `consumer` to the rank that will run it."""

    consumer: Action
    peer: int


class Receive(NamedTuple):
    """Start receiving the input of `consumer`, which waits for it."""

    consumer: Action
    peer: int


Instruction = Action | Send | Receive
