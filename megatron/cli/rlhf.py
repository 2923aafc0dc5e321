"""`megatron rlhf`"""

import os
from collections.abc import Sequence

from megatron.config.flags.posttrain_commands import rlhf_steps


def run(argv: Sequence[str]) -> None:
    steps = rlhf_steps(argv)
    from megatron.posttrain.rlhf import run_rlhf

    run_rlhf(steps, os.environ)
