"""What every attention kernel offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from megatron.kernels.specs import QKV, AttentionOptions

#: The tiles of a wider head would not fit in a GPU's shared memory.
WIDEST_HEAD = 256
#: The names of our GPU kernel with each of its tilings.
TRITON_NAMES = "Triton", "Triton with other tiles"


class AttentionKernel(ABC):
    """A forward and a backward pass over [sample, position, head, channel], outside autograd.

    The tensors may be strided, but their channels are adjacent, and keys lie as values do.
    Neighbouring query heads share a key and value head if there are fewer of those. If there are
    fewer queries than keys, they are the last positions, and all inputs are contiguous.
    """

    name: str
    #: Whether `backward` can write its results where it is told to.
    writes_in_place = False

    def serves(self, query: Tensor, options: AttentionOptions) -> bool:
        """Whether the kernel can take this call, whose variant it is a candidate for."""
        return True

    @abstractmethod
    def forward(self, inputs: QKV, options: AttentionOptions) -> Sequence[Tensor]:
        """The mixed values, and then whatever else `backward` needs."""

    @abstractmethod
    def backward(
        self,
        grad: Tensor,
        inputs: QKV,
        kept: Sequence[Tensor],
        options: AttentionOptions,
        into: QKV | None,
    ) -> QKV:
        """The inputs' gradients. `kept` is all that `forward` gave, and `grad` is contiguous.

        `into` has the strides of `inputs`, and is given only if `writes_in_place`.
        """
