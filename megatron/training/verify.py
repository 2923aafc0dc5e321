"""Proof for users: their layout and one process, side by side on the same batches."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from megatron.checkpoint.folder import foreign_checkpoints, own_checkpoints
from megatron.config.commands import VerifyConfig
from megatron.config.errors import UserError
from megatron.config.fp8 import Fp8Config
from megatron.config.job import Request
from megatron.config.notices import log
from megatron.config.parallel import ComputeConfig, ParallelConfig
from megatron.config.run import CheckpointConfig
from megatron.config.topology import Topology
from megatron.config.training import TrainConfig
from megatron.engine.attention_choice import choose_attention_kernels
from megatron.engine.engine import Engine
from megatron.engine.kernel_check import calls_of, check_kernels
from megatron.engine.spec import EngineSpec
from megatron.launch.failures import reported_by_first
from megatron.model.batch import MicroBatch
from megatron.model.context import LayerContext
from megatron.optim.bucket import Bucket
from megatron.optim.muon.orthogonaliser import working_dtype
from megatron.optim.optimizer import StepStats
from megatron.parallel.placement import Shard
from megatron.parallel.world import World
from megatron.pipeline.lowering import lower
from megatron.pipeline.proof import prove
from megatron.pipeline.timeline import Deadlock
from megatron.planner.steady_state import to_steady_state
from megatron.training.batches import BatchReader
from megatron.training.differences import from_last, swap_tensors
from megatron.training.job import TrainingJob, prepare
from megatron.training.reports.summary import describe
from megatron.training.routes import Choices, Flips, RouteRecorder, RouteReplayer
from megatron.training.scale_down import scaled_down
from megatron.training.verify_fp8 import Fp8Tolerance, judge_products

#: The relative difference that rounding can explain. A lost term or factor is of the order of 1.
_TOLERANCE_IN_32_BITS, _TOLERANCE_IN_16_BITS = 1e-3, 5e-2
_MOST_OVERFLOWS = 64


def comparable(request: Request[TrainConfig], wishes: VerifyConfig) -> Request[TrainConfig]:
    """The request without what is known to depend on the layout, and without outputs."""
    config, changes = request.config, ["nothing is saved, logged to files or validated"]
    if config.run.eval_only:
        raise UserError("megatron verify compares gradients. Drop --eval-only.")
    if wishes.scale_down:
        config = scaled_down(config, request.topology, wishes.steps + _MOST_OVERFLOWS)
    load = config.checkpoint.load
    if load == config.checkpoint.save and load and not _holds_checkpoints(load):
        load = None
    kept = ("load_iteration", "finetune", "no_load_optim", "switch_to_muon") if load else ()
    reading = {name: getattr(config.checkpoint, name) for name in (*kept, "pretrained_checkpoint")}
    config = replace(config, checkpoint=CheckpointConfig(load=load, **reading))
    if config.data.dataloader_type == "cyclic":
        config = replace(config, data=replace(config.data, dataloader_type="single"))
        changes.append("--dataloader-type is single")
    if load and _has_finished(replace(request, config=config)):
        afresh = replace(config.checkpoint, finetune=True)
        rate = replace(config.learning_rate, lr_anneal_style=None)
        config = replace(config, checkpoint=afresh, learning_rate=rate)
        changes.append(f"the run in {load} has finished, so its weights start again at iteration 0")
    if request.topology.size == 1:
        changes.append("there is one rank, so add --nproc or a launcher to test a layout")
    notice = f"For this check, {'; '.join(changes)}."
    return replace(request, config=config, notices=(*request.notices, notice))


def verify(job: TrainingJob, world: World, steps: int) -> None:
    """Trains under the layout and, on the last rank, alone. Raises UserError if the two differ."""
    log.info(describe(job))
    _prove_no_deadlock(job, world)
    (spec,) = job.engines
    is_exact = job.config.precision.name == "fp32"
    tolerance = _TOLERANCE_IN_32_BITS if is_exact else _TOLERANCE_IN_16_BITS
    verdict = f"{job.topology} matches one process, within {tolerance:g}"
    if spec.config.fp8.fp8_format is None:
        _compare(job, spec, world, steps, lambda _: tolerance)
    else:
        log.info("First without FP8, whose rounding would hide a small fault:")
        plain = replace(spec, config=replace(spec.config, fp8=Fp8Config()))
        if world.device.type == "cuda":
            check_kernels(calls_of([plain], world), world)
        in_fp8 = Fp8Tolerance(tolerance)
        _compare(job, plain, world, steps, in_fp8.without_fp8)
        gc.collect()  # The engines have cycles, and the next two need their memory.
        log.info("Now with FP8:")
        judge_products(spec.config, world)
        wider = _compare(job, spec, world, steps, in_fp8.with_fp8)
        verdict += f" without FP8 and {wider:g} with it"
    if world.is_last:
        print(f"{verdict}.", flush=True)


def _compare(
    job: TrainingJob,
    spec: EngineSpec,
    world: World,
    steps: int,
    tolerance_of: Callable[[Engine], float],
) -> float:
    """Returns the tolerance, which may depend on the first gradients of the one process."""
    alone = World(Topology(), world.device, heartbeat=world.heartbeat)
    runs = [(spec, world), (_alone(spec), alone)] if world.is_last else [(spec, world)]
    if world.device.type == "cuda":  # Without TP and CP the widths differ, and so do the binaries.
        check_kernels(calls_of([each for each, _ in runs[1:]], alone), world)
        if world.is_last and job.topology.along("tp", "cp") > 1:
            choose_attention_kernels([runs[1][0]], alone)
    engines = [Engine(*run) for run in runs]
    readers = [BatchReader(job.config, job.tokenizer.eod, place) for _, place in runs]
    replayer = RouteReplayer(engines[0])
    recorder = RouteRecorder(engines[-1]) if world.is_last else None
    precision, start = job.config.precision, job.resume.counters
    if job.config.optimizer.optimizer == "muon" and not spec.config.fp8.fp8_format:
        _judge_muon(job, world, engines[0], engines[-1])
    applied, compared, tolerance = start.applied_samples, 0, 0.0
    numbers = range(start.iteration + 1, job.batch_schedule.last_iteration + 1)
    for number in numbers[: steps + _MOST_OVERFLOWS]:
        assert job.corpus.train is not None
        samples = job.batch_schedule.samples(number)
        batches = [each for reader in readers for each in reader.read(job.corpus.train, [samples])]
        of_one = None
        if world.is_last:
            of_one = engines[-1].compute_gradients(batches[-1]), engines[-1].metrics.take_means()
        expected, its_metrics = from_last(world, of_one)
        _pass_routes(world, recorder.take() if recorder else {}, replayer, batches[0])
        ours, metrics = engines[0].compute_gradients(batches[0]), engines[0].metrics.take_means()
        if not (ours.overflowed or expected.overflowed):
            if not compared:
                tolerance = from_last(world, world.is_last and tolerance_of(engines[-1]))
            differences = _swap_gradients(job, world, engines[0], engines[-1])
            _judge_routes(number, world.control.exchange(replayer.flips(tolerance)), tolerance)
            _judge(number, ours, expected, differences, tolerance)
            _judge_metrics(metrics, its_metrics, max(tolerance, 1e-2))
            compared += 1
        elif precision.fp16:  # which steps overflow depends on the layout
            log.info(f"Iteration {number} overflowed in fp16, so it is not compared.")
            expected = expected._replace(grad_norm=math.inf)
        else:
            raise UserError(
                f"in iteration {number} the gradient norm is {ours.grad_norm}, and "
                f"{expected.grad_norm} in one process. Do not train with these flags."
            )
        for engine in engines:
            engine.update(expected, *job.learning_rate.rates(applied))
        _judge_buffers(number, world, engines[0], engines[-1])
        applied += 0 if expected.overflowed else len(samples) * job.batch_schedule.span(number).pace
        if compared == steps:
            break
    engines[0].state.finish_param_sync()
    if not compared:
        raise UserError(
            "no iteration with finite gradients was left to compare. Lengthen the run, or lower "
            "--initial-loss-scale."
        )
    return tolerance


def _holds_checkpoints(folder: Path) -> bool:
    return folder.is_dir() and bool(own_checkpoints(folder) or foreign_checkpoints(folder))


def _has_finished(request: Request[TrainConfig]) -> bool:
    with reported_by_first(request.launch.local_rank):
        job = prepare(request)
    return job.resume.counters.iteration >= job.batch_schedule.last_iteration


def _pass_routes(
    world: World, routes: dict[str, Choices], replayer: RouteReplayer, batches: Sequence[MicroBatch]
) -> None:
    """Hands the choices of one process to all ranks. A layer at a time, they take little room."""
    for name in from_last(world, list(routes)):
        arrays = from_last(world, [each.numpy() for each in routes.pop(name, ())])
        replayer.give(name, Choices(*map(torch.from_numpy, arrays)), batches)


def _judge_routes(number: int, of_ranks: Sequence[dict[str, Flips]], tolerance: float) -> None:
    names = dict.fromkeys(name for own in of_ranks for name in own)
    flips = {name: Flips.of_all([own[name] for own in of_ranks if name in own]) for name in names}
    if flips:
        total = Flips.of_all(list(flips.values()))
        log.info(
            f"iteration {number}: {total.flipped} of {total.choices} choices of experts flipped "
            f"(near ties: {total.near_ties}), at gaps up to {total.widest_gap:.1e}"
        )
    for name, each in flips.items():
        each.judge(name, tolerance)


def _judge_buffers(number: int, world: World, ours: Engine, alone: Engine) -> None:
    """The expert bias and the global shares follow from counts, which the same choices fix."""
    own, whole = (
        {shard.name: shard.values.tolist() for shard in engine.built_in_buffers()}
        for engine in (ours, alone)
    )
    expected = from_last(world, whole)
    for names in world.control.exchange([name for name in own if own[name] != expected[name]]):
        if names:
            raise UserError(
                f"after iteration {number}, {names[0]} differs from one process's. Do not train on "
                "this layout."
            )


def _judge(
    number: int,
    ours: StepStats,
    expected: StepStats,
    differences: dict[str, float],
    tolerance: float,
) -> None:
    worst = max(differences, key=differences.__getitem__)
    log.info(
        f"iteration {number}: loss {ours.loss:.6f} (one process: {expected.loss:.6f}), grad norm "
        f"{ours.grad_norm:.6f} ({expected.grad_norm:.6f}), largest gradient difference "
        f"{differences[worst]:.1e} in {worst}"
    )
    if differences[worst] > tolerance:
        count = sum(difference > tolerance for difference in differences.values())
        raise UserError(
            f"the gradient of {worst} differs from one process's by {differences[worst]:.1e}, and "
            f"{count} of {len(differences)} are past {tolerance:g}. Do not train on this layout."
        )
    for name, a, b in zip(("loss", "gradient norm"), ours[:2], expected[:2], strict=True):
        if not math.isclose(a or 0, b or 0, rel_tol=tolerance):
            raise UserError(f"the {name} is {a}, but {b} in one process. Do not use this layout.")


def _judge_metrics(ours: dict[str, float], expected: dict[str, float], tolerance: float) -> None:
    for name, value in expected.items():
        if not math.isclose(ours[name], value, rel_tol=tolerance, abs_tol=tolerance / 10):
            raise UserError(
                f"the metric {name} is {ours[name]:g}, but {value:g} in one process. If it sums "
                "over a column-parallel linear's outputs, declare it with partial=True."
            )


def _swap_gradients(
    job: TrainingJob, world: World, ours: Engine, alone: Engine
) -> dict[str, float]:
    """Give the layout the gradients of one process, and return how far off its own were.

    Both then keep the same weights. Otherwise Adam would blow their rounding up, step by step.
    """
    trained = [bucket for bucket in ours.state.buckets if bucket.kind.trainable]
    shards = [shard for bucket in trained for shard in bucket.owned_shards(bucket.owned_grads)]
    wholes = list(alone.state.gradient_shards()) if world.is_last else []
    return swap_tensors(job.layout.shapes, world, shards, wholes)


def _judge_muon(job: TrainingJob, world: World, ours: Engine, alone: Engine) -> None:
    """Both orthogonalise their weights, since a gradient of low rank would amplify rounding."""
    is_exact = working_dtype(job.config.optimizer, job.config.precision) == torch.float32
    tolerance = _TOLERANCE_IN_32_BITS if is_exact else _TOLERANCE_IN_16_BITS
    shards, wholes = _orthogonalised(ours), _orthogonalised(alone) if world.is_last else []
    differences = swap_tensors(job.layout.shapes, world, shards, wholes)
    for worst in sorted(differences, key=differences.__getitem__)[-1:]:
        finding = f"{worst} differs from one process's by {differences[worst]:.1e}"
        if differences[worst] > tolerance:
            raise UserError(f"Muon's orthogonalised {finding}. Do not train on this layout.")
        log.info(f"Muon's least exact matrix {finding}.")


def _orthogonalised(engine: Engine) -> list[Shard]:
    results: dict[Bucket, torch.Tensor] = {}
    if orthogonaliser := engine.optimizer.orthogonaliser:
        engine.state.finish_param_sync()
        orthogonaliser.run(
            lambda wave: [values.copy_(bucket.owned_values) for bucket, values in wave.items()],
            results.update,
        )
    return [shard for bucket, values in results.items() for shard in bucket.owned_shards(values)]


def _prove_no_deadlock(job: TrainingJob, world: World) -> None:
    """A run on Gloo cannot show that the same messages would get through under NCCL."""
    schedule, context = job.layout.schedule, LayerContext.of(job.config.engine, world.layer_groups)
    count = to_steady_state(schedule, job.workload().micro_batches)
    with world.together():
        try:
            if world.is_last:
                prove(schedule, lower(schedule, count), count, job.layout.collectives(context))
        except Deadlock as error:
            raise UserError(f"under NCCL {error}. Do not train on this layout.") from None


def _alone(spec: EngineSpec) -> EngineSpec:
    compute = ComputeConfig(attention_backend=spec.config.compute.attention_backend)
    config = replace(spec.config, parallel=ParallelConfig(), compute=compute)
    layout = spec.layout.under(config.parallel, config.model.num_layers)
    return replace(spec, config=config, layout=layout, graph_obstacle="it is the reference")
