"""--layout auto: the fastest layout on as many of a job's ranks as any layout can use."""

import math
from dataclasses import replace

from megatron.config.errors import UserError
from megatron.config.fields import flag_name
from megatron.config.plan import SEARCHED
from megatron.config.plural import counted, name_ranks
from megatron.config.topology import Topology
from megatron.planner.advice import more_ranks
from megatron.planner.meshes import Fixed, topologies
from megatron.planner.model_state import state_on_devices
from megatron.planner.search import Candidate, search_among
from megatron.planner.wording import layout_flags, size
from megatron.planner.workload import Workload


def choose_layouts(run: Workload, ranks: int, fixed: Fixed, count: int = 1) -> list[Candidate]:
    """The fastest few of those that leave the fewest ranks idle. They keep `run`'s fixed flags."""
    cluster = run.cluster
    # A user's layer may need whole sequences, and only its author knows.
    kept = fixed if run.layout.is_built_in else fixed | {"sequence_parallel"}
    too_large: set[Topology] = set()
    for working in range(ranks, _too_few_ranks(run), -1):
        meshes = [t for t in topologies(run, working, kept) if replace(t, dp=1) not in too_large]
        if found := search_among(run, meshes, cluster.usable, count, kept):
            return found
        if not _replicas_compete(run):  # Fewer of them would only leave each more to hold.
            too_large.update(replace(each, dp=1) for each in meshes)
    if fixed:
        remedy = f"Start more ranks, or change or drop {_named(fixed)}."
    else:
        remedy = more_ranks(run, ranks, cluster.usable)
    room = size(cluster.capacity)
    if run.config.offloads and math.isfinite(cluster.host_memory):
        room += f", with the offloaded state in a node's {size(cluster.host_memory)}"
    raise UserError(
        f"--layout auto finds no layout of up to {counted(ranks, 'rank')} that both divides the "
        f"model and the batch, and fits in {room}. {remedy}"
    )


def choice_notices(chosen: Workload, ranks: int, fixed: Fixed) -> list[str]:
    """What was chosen, which ranks it leaves idle, and which of the user's flags."""
    working, device = chosen.topology.size, chosen.cluster.card.name
    notices = [
        f"For {counted(ranks, f'{device} rank')}, --layout auto chose: {layout_flags(chosen)}"
    ]
    if working < ranks:
        notices.append(
            f"No layout fits more than {working:,} of the {ranks:,} ranks"
            + f" with {_named(fixed)}" * bool(fixed)
            + f", which leaves {name_ranks(range(working, ranks))} idle."
        )
    typed = *map(flag_name, fixed), "--pp-partition-method"
    if unused := [name for name in chosen.config.parallel.unused_flags() if name in typed]:
        notices.append(f"These have no effect in that layout: {' '.join(unused)}")
    return notices


def _replicas_compete(run: Workload) -> bool:
    """Whether they share a device, or each offloads its whole state to a host that they share."""
    shares_device = run.cluster.ranks_per_node > run.cluster.devices_per_node
    return shares_device or (run.config.offloads and run.config.parallel.zero_stage == 0)


def _too_few_ranks(run: Workload) -> int:
    """A number of ranks that could not hold the model's state, even if they shared it evenly."""
    return int(state_on_devices(run) / run.cluster.usable)


def _named(fixed: Fixed) -> str:
    return "your " + ", ".join(flag_name(name) for name in SEARCHED if name in fixed)
