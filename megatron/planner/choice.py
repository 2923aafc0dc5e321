"""--layout auto: the fastest layout on as many of a job's ranks as any layout can use."""

from megatron.config.errors import UserError
from megatron.config.fields import flag_name
from megatron.config.plan import SEARCHED
from megatron.config.plural import counted, name_ranks
from megatron.planner.advice import more_ranks
from megatron.planner.model_state import resident_state
from megatron.planner.search import Candidate, Fixed, search
from megatron.planner.wording import layout_flags, size
from megatron.planner.workload import Workload


def choose_layouts(run: Workload, ranks: int, fixed: Fixed, count: int = 1) -> list[Candidate]:
    """The fastest few of those that leave the fewest ranks idle. They keep `run`'s fixed flags."""
    cluster = run.cluster
    # A user's layer may need whole sequences, and only its author knows.
    kept = fixed if run.layout.is_built_in else fixed | {"sequence_parallel"}
    for working in range(ranks, _too_few_ranks(run), -1):
        if found := search(run, working, cluster.usable, count, kept):
            return found
    if fixed:
        remedy = f"Start more ranks, or change or drop {_named(fixed)}."
    else:
        remedy = more_ranks(run, ranks, cluster.usable)
    raise UserError(
        f"--layout auto finds no layout of up to {counted(ranks, 'rank')} that both divides the "
        f"model and the batch, and fits in {size(cluster.capacity)}. {remedy}"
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


def _too_few_ranks(run: Workload) -> int:
    """A number of ranks that could not hold the model's state, even if they shared it evenly."""
    weights, gradients, optimizer = resident_state(run.layers, run)
    on_device = weights + gradients + optimizer * (not run.config.offloads)
    return int(on_device * run.topology.tp / run.cluster.usable)


def _named(fixed: Fixed) -> str:
    return "your " + ", ".join(flag_name(name) for name in SEARCHED if name in fixed)
