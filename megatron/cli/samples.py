"""`megatron samples`"""

import json
import sys
from collections.abc import Sequence

from megatron.config.command_line import read_request_with
from megatron.config.commands import SamplesConfig
from megatron.hf.inheritance import inherit


def run(argv: Sequence[str]) -> None:
    request, config = read_request_with("samples", SamplesConfig, argv, {}, inherit)
    from megatron.data.files import printable
    from megatron.training.replay import Replay

    for notice in request.notices:
        print(notice, file=sys.stderr)
    replay = Replay.open(request)
    samples = replay.batch(config.iteration).tolist()
    if config.json:
        print(json.dumps(samples))
        return
    for position, ids in zip(replay.itinerary.samples(config.iteration), samples, strict=True):
        print(f"----- iteration {config.iteration}, sample {position} -----")
        print(printable(replay.tokenizer.decode(ids)))
