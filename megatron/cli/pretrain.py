"""`megatron pretrain`"""

from collections.abc import Sequence

from megatron.training.entry import pretrain


def run(argv: Sequence[str]) -> None:
    pretrain(argv)
