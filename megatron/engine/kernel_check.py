"""The check before a run on GPUs: a kernel that is wrong on any rank is replaced on all."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch

from megatron.config.notices import log
from megatron.engine.dry_run import DryRun
from megatron.kernels import dispatch
from megatron.kernels.check import KERNELS, Call, compare
from megatron.parallel.world import World
from megatron.training.job import Job


def calls_of(job: Job, world: World) -> Iterator[Call]:
    """What this rank will ask of the kernels, for all the job's models, on small inputs."""
    for each in job, *job.recipe.companions(job):
        for call in DryRun(each, world).calls():
            world.heartbeat.beat()
            yield call
    if job.recipe.decodes:
        yield DryRun(job, world).decoding_call()


def check_kernels(calls: Iterable[Call], world: World) -> None:
    """Every rank must call it, with any calls or none."""
    world.heartbeat.enter("checking the kernels")
    device = world.device
    unsettled = (call for call in calls if not dispatch.has_fallen_back(device, call.name))
    faults = {name: each.fault for name, each in compare(unsettled, device).items() if each.fault}
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    if not world.control.all_reduce(torch.tensor([len(faults)])).item():
        return
    of_ranks = world.control.exchange(faults)
    names_by_finding: dict[tuple[int, str], list[str]] = defaultdict(list)
    for name in KERNELS:
        if ranks := [rank for rank, its_faults in enumerate(of_ranks) if name in its_faults]:
            dispatch.fall_back(device, name)
            names_by_finding[ranks[0], of_ranks[ranks[0]][name]].append(name)
    if world.is_last:
        log.warning(_notice(names_by_finding, world.topology.size))


def _notice(names_by_finding: dict[tuple[int, str], list[str]], ranks: int) -> str:
    lines = ["These kernels failed their check, so their slower PyTorch bodies will run instead:"]
    for (rank, fault), names in names_by_finding.items():
        lines.append(f"  {', '.join(names)}: {fault}" + f", on rank {rank}" * (ranks > 1))
    lines.append(
        "Triton needs its package, a C compiler (set CC) and Python's headers on every node. If it "
        "has them, please report this with the file that `megatron doctor --report FILE` writes."
    )
    return "\n".join(lines)
