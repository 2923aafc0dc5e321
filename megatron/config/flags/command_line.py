"""From a training command, as Megatron users write it, to checked settings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from megatron.config.commands import IndexConfig
from megatron.config.errors import UserError
from megatron.config.fields import Config, flag_name
from megatron.config.flags.deepspeed import DeepSpeedFile
from megatron.config.flags.legacy import add_legacy_flags
from megatron.config.flags.parser import FlagParser, build_config
from megatron.config.launch import Launch
from megatron.config.plan import HARDWARE, SEARCHED, PlanConfig
from megatron.config.tokenizer import TokenizerConfig
from megatron.config.topology import Topology
from megatron.config.training import TrainConfig

C = TypeVar("C", bound=Config)

#: Adds to the typed flags those of --pretrained-checkpoint, which a higher floor has to read.
Inherit = Callable[[Mapping[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class Request:
    """What the user asked for, and what they should be told about how it was read."""

    config: TrainConfig
    launch: Launch
    topology: Topology
    notices: tuple[str, ...] = ()


def training_parser(command: str = "pretrain", own: type[Config] = TrainConfig) -> FlagParser:
    """The training flags, after those that are the command's `own`."""
    parser = FlagParser(command, own)
    if own is not TrainConfig:
        parser.add_config(TrainConfig)
    add_legacy_flags(parser)
    return parser


def read_request(
    argv: Sequence[str], environ: Mapping[str, str], inherit: Inherit = dict
) -> Request:
    return settle(inherit(training_parser().given(argv)), environ)


def read_request_with(
    command: str,
    own: type[C],
    argv: Sequence[str],
    environ: Mapping[str, str],
    inherit: Inherit = dict,
) -> tuple[Request, C]:
    given = inherit(training_parser(command, own).given(argv))
    extra = build_config(own, given)
    if not isinstance(extra, IndexConfig):
        return settle(given, environ), extra
    # These commands run outside the job, so its size comes from flags or is the smallest.
    parallel = build_config(TrainConfig, given).parallel
    smallest = parallel.tensor_model_parallel_size * parallel.pipeline_model_parallel_size
    stated = extra.world_size or given.get("nproc")
    return settle(given, {}, stated or smallest, size_is_guessed=not stated), extra


def read_plan_request(argv: Sequence[str], inherit: Inherit = dict) -> tuple[Request, PlanConfig]:
    """For a search, the request has the smallest layout that its flags allow."""
    given = dict(inherit(training_parser("plan", PlanConfig).given(argv)))
    if "vocab_size" in given:  # it stands for the tokenizer, whose files may be elsewhere
        others = [n for n in given if n in TokenizerConfig.__annotations__ and n != "vocab_size"]
        given = {name: value for name, value in given.items() if name not in others}
        given["without_effect"] = *given.get("without_effect", ()), *map(flag_name, others)
    plan = build_config(PlanConfig, {"world_size": given.get("nproc")} | given)
    if given.get("device") == "cpu" and (named := [name for name in HARDWARE if name in given]):
        raise UserError(f"{flag_name(named[0])} and --device cpu exclude each other. Keep one.")
    if plan.calibration and "gpu" in given:
        raise UserError("--gpu and --calibration both name the card. Keep one.")
    if plan.search and not plan.world_size:
        raise UserError("--search needs the number of ranks. Add --world-size.")
    if plan.search and "global_batch_size" not in given:
        raise UserError("--search needs a batch that all layouts share. Add --global-batch-size.")
    chosen = [flag_name(name) for name in SEARCHED if plan.search and name in given]
    given = {"micro_batch_size": 1} | given if plan.search else given

    parallel = build_config(TrainConfig, given).parallel
    smallest = parallel.tensor_model_parallel_size * parallel.pipeline_model_parallel_size
    stated = None if plan.search else plan.world_size
    request = settle(given, {}, stated or smallest, size_is_guessed=not stated)
    notices = [f"The search makes its own choice of: {' '.join(chosen)}"] if chosen else []
    return replace(request, notices=(*request.notices, *notices)), plan


def settle(
    given: Mapping[str, Any],
    environ: Mapping[str, str],
    world_size: int | None = None,
    size_is_guessed: bool = False,
    kind: type[TrainConfig] = TrainConfig,
    untyped: Collection[str] = (),
) -> Request:
    """Apply ds_config.json to the typed flags, and check them against the number of ranks."""
    config = build_config(kind, given)
    file = None
    if config.deepspeed.deepspeed and config.deepspeed.deepspeed_config:
        file = DeepSpeedFile(config.deepspeed.deepspeed_config)
        config = build_config(kind, file.overrule(given))
    launch = config.launch.launch(environ)
    topology = config.parallel.topology(world_size or launch.world_size)
    config = config.on(topology)

    notices = []
    unused = [*given.get("without_effect", ()), *config.unused_flags()]
    if topology.dp == 1 and not size_is_guessed:
        unused += [flag_name(n) for n in ("zero_stage", "use_distributed_optimizer") if n in given]
    if topology.size == 1 and not size_is_guessed:
        unused += config.run.set_flags("check_replicas_interval")
    if file:
        data_size = None if size_is_guessed else topology.dp
        file.check_batch(config.batch.micro_batch_size, config.batch.full_size, data_size)
        notices += file.notices
        unused += [f"{file.path.name}:{key}" for key in file.unused]
    if unused := [name for name in unused if name not in map(flag_name, untyped)]:
        notices.append(f"These have no effect here: {' '.join(dict.fromkeys(unused))}")
    return Request(config, launch, topology, tuple(notices))
