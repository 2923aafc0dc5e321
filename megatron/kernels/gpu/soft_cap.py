"""The soft cap of attention's scores and of the logits."""

from typing import Any

import triton
import triton.language as tl


def cap_argument(cap: float | None, scale: float = 1) -> float | None:
    """The cap of values that are yet to be multiplied by `scale`. None compiles it away."""
    return cap / scale if cap else None


@triton.jit
def soft_capped(x: tl.tensor, cap: tl.tensor) -> Any:
    """cap * tanh(x / cap), and its derivative. Both keep their relative precision for any x.

    The GPU's own tanh has 11 good bits, so under a cap of 50 a probability could be off by 2%.
    """
    u = x * (1 / cap)
    decay = tl.exp2(tl.abs(u) * -2.8853900817779268)  # exp(-2|u|)
    share = 1 / (1 + decay)
    far = (1 - decay) * share * tl.where(u < 0, -cap, cap)
    # Near 0 that difference would cancel, and the Taylor series takes over.
    u2 = u * u
    near = x * (1 + u2 * (-1 / 3 + u2 * (2 / 15 + u2 * (-17 / 315 + u2 * (62 / 2835)))))
    return tl.where(tl.abs(u) < 0.3, near, far), 4 * decay * share * share
