"""The check before a run on GPUs: a kernel that is wrong on any rank is replaced on all."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch

from megatron.config.notices import log
from megatron.engine.decoding_call import decoding_calls
from megatron.engine.dry_run import DryRun
from megatron.engine.spec import EngineSpec
from megatron.kernels import dispatch
from megatron.kernels.check import KERNELS, Call, compare
from megatron.parallel.world import World


def calls_of(specs: Sequence[EngineSpec], world: World) -> Iterator[Call]:
    """What this rank will ask of the kernels for all these models, on small inputs."""
    for spec in specs:
        for call in DryRun(spec, world).calls():
            world.heartbeat.beat()
            yield call
        if spec.config.decodes:
            yield from decoding_calls(spec, world)


def check_kernels(calls: Iterable[Call], world: World) -> None:
    """Replaces the kernels that fail on any rank. Every rank must call it, even without calls."""
    world.heartbeat.enter("checking the kernels")
    device = world.device
    unchecked = (call for call in calls if not dispatch.has_fallen_back(device, call.name))
    faults = {name: each.fault for name, each in compare(unchecked, device).items() if each.fault}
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
    lines = ["These kernels failed their check, so slower PyTorch code will run instead:"]
    for (rank, fault), names in names_by_finding.items():
        lines.append(f"  {', '.join(names)}: {fault}" + f", on rank {rank}" * (ranks > 1))
    lines.append(
        "Triton needs its package, a C compiler (set CC) and Python's headers on every node. If it "
        "has them, please report this with the file that `megatron doctor --report FILE` writes."
    )
    return "\n".join(lines)
