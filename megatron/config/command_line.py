"""From a training command, as Megatron users write it, to checked settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron.config.deepspeed import DeepSpeedFile
from megatron.config.launch import Launch
from megatron.config.legacy import add_legacy_flags
from megatron.config.parser import FlagParser, build_config
from megatron.config.topology import Topology
from megatron.config.training import TrainConfig


@dataclass(frozen=True)
class Request:
    """What the user asked for, and what they should be told about how it was read."""

    config: TrainConfig
    launch: Launch
    topology: Topology
    notices: tuple[str, ...] = ()


def training_parser(command: str = "pretrain") -> FlagParser:
    parser = FlagParser(command, TrainConfig)
    add_legacy_flags(parser)
    return parser


def read_request(argv: Sequence[str], environ: Mapping[str, str]) -> Request:
    return settle(training_parser().given(argv), environ)


def settle(given: Mapping[str, Any], environ: Mapping[str, str]) -> Request:
    """Apply ds_config.json to the typed flags, and check them against the number of ranks."""
    config = build_config(TrainConfig, given)
    file = None
    if config.deepspeed.deepspeed and config.deepspeed.deepspeed_config:
        file = DeepSpeedFile(config.deepspeed.deepspeed_config)
        config = build_config(TrainConfig, file.overrule(given))
    launch = config.launch.launch(environ)
    topology = config.parallel.topology(launch.world_size)
    config = config.on(topology)

    notices = []
    unused = [*given.get("without_effect", ()), *config.unused_flags()]
    if file:
        file.check_batch(config.batch.micro_batch_size, config.batch.full_size, topology.data)
        notices += file.notices
        unused += [f"{file.path.name}:{key}" for key in file.unused]
    if unused:
        notices.append(f"These have no effect here: {' '.join(dict.fromkeys(unused))}")
    return Request(config, launch, topology, tuple(notices))
