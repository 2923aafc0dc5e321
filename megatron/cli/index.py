"""`megatron index`"""

from collections.abc import Sequence

from megatron.config.command_line import read_request_with
from megatron.config.commands import IndexConfig


def run(argv: Sequence[str]) -> None:
    request, _ = read_request_with("index", IndexConfig, argv, {})
    from megatron.training.replay import Replay

    print(*request.notices, *Replay.open(request).corpus.describe(), sep="\n")
