"""`megatron index`"""

from collections.abc import Sequence

from megatron.config.commands import IndexConfig
from megatron.config.errors import UserError, describe
from megatron.config.flags.command_line import read_request_with
from megatron.config.printable import printable
from megatron.pretrained.inheritance import inherit


def run(argv: Sequence[str]) -> None:
    request, _ = read_request_with("index", IndexConfig, argv, {}, inherit)
    from megatron.training.replay import Replay

    corpus = Replay.open(request).corpus
    if corpus.cache_failure:
        raise UserError(
            f"cannot store the indexes ({describe(corpus.cache_failure)}). "
            "Set --data-cache-path to a folder with room."
        )
    print(printable("\n".join([*request.notices, *corpus.describe()])))
