"""`megatron samples`"""

import json
from collections.abc import Sequence

from megatron.config.commands import SamplesConfig
from megatron.config.flags.building import build_config
from megatron.config.flags.command_line import read_request_with
from megatron.config.flags.posttrain_commands import posttrain_parser
from megatron.config.notices import to_stderr
from megatron.config.posttrain import KINDS, PostTrainConfig, RlConfig
from megatron.config.printable import printable
from megatron.pretrained.inheritance import inherit


def run(argv: Sequence[str]) -> None:
    if argv and argv[0] in KINDS:
        _show_rows(KINDS[argv[0]], argv[1:])
        return
    request, config = read_request_with("samples", SamplesConfig, argv, {}, inherit)
    from megatron.training.replay import Replay

    to_stderr(*request.notices)
    replay = Replay.open(request)
    samples = replay.batch(config.iteration).tolist()
    if config.json:
        print(json.dumps(samples))
        return
    for position, ids in zip(replay.batch_schedule.samples(config.iteration), samples, strict=True):
        print(f"----- iteration {config.iteration}, sample {position} -----")
        print(printable(replay.tokenizer.decode(ids)))


def _show_rows(kind: type[PostTrainConfig], argv: Sequence[str]) -> None:
    parser = posttrain_parser(kind)
    parser.add_config(SamplesConfig)
    given = parser.given(argv)
    config = build_config(SamplesConfig, given)
    from megatron.posttrain.entry import STEPS
    from megatron.posttrain.settings import read_step
    from megatron.posttrain.showing import documents, marked
    from megatron.training.replay import Replay

    request = read_step(kind, given, None)
    to_stderr(*request.notices)
    replay = Replay.open(request, STEPS[kind.command])
    to_stderr(*replay.corpus.describe())
    is_prompt = issubclass(kind, RlConfig)
    samples = [documents(sample, is_prompt) for sample in replay.batch(config.iteration)]
    if config.json:
        print(json.dumps([[each._asdict() for each in sample] for sample in samples]))
        return
    for position, sample in zip(
        replay.batch_schedule.samples(config.iteration), samples, strict=True
    ):
        for number, document in enumerate(sample, start=1):
            print(f"----- iteration {config.iteration}, sample {position}, document {number} -----")
            print(marked(document, replay.tokenizer))
