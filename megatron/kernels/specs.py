"""The small values that tell a kernel what to compute."""

from typing import Literal, NamedTuple

from torch import Tensor

from megatron.kernels.philox import Dropout


class Activation(NamedTuple):
    """`function(x)`, or if gated, `function(gate) * up` over alternating gate and up columns."""

    function: Literal["gelu_tanh", "gelu_erf", "relu", "silu", "identity"]
    gated: bool = False


class Scores(NamedTuple):
    """How query-key products become causal attention probabilities."""

    scale: float
    dropout: Dropout | None = None
    #: The global number of this rank's first head, which picks its dropout masks.
    first_head: int = 0
    #: int32 [batch, position]: the first key that the query at each position may see.
    document_start: Tensor | None = None
    #: float32 [head]: a scaled score is lowered by slope * (query position - key position).
    alibi_slopes: Tensor | None = None


class AdamStep(NamedTuple):
    """The scalars of update `number`, counted from 1."""

    number: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    #: Undoes the loss scale and applies clipping.
    grad_factor: float
