"""`megatron samples`"""

import json
import re
import sys
from collections.abc import Sequence

from megatron.config.command_line import read_request_with
from megatron.config.commands import SamplesConfig

#: A corpus may hold escape sequences, which a terminal would obey.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(argv: Sequence[str]) -> None:
    request, config = read_request_with("samples", SamplesConfig, argv, {})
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
        print(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], replay.tokenizer.decode(ids)))
