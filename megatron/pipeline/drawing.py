"""Pictures of a timeline: ranks from top to bottom, time from left to right."""

from pathlib import Path

from rich.text import Text

from megatron.data.images import new_figure, save_figure
from megatron.pipeline.actions import Action
from megatron.pipeline.schedules import Schedule
from megatron.pipeline.timeline import Timeline

#: Each pass's colours, for a rank's even and odd chunks.
_COLOURS = {"F": ("#8fbcf0", "#d2e4fa"), "B": ("#7fcf9f", "#cdeeda"), "W": ("#f2c064", "#fae6bd")}
_LARGEST_IMAGE_INCHES = 200


def caption(timeline: Timeline) -> str:
    schedule = timeline.schedule
    held = max(map(timeline.held, range(schedule.ranks)))
    return (
        f"{schedule.name}: idle time is {timeline.bubble:.1%} of useful time, and a rank holds "
        f"the activations of up to {held:g} micro-batches"
    )


def as_text(timeline: Timeline, width: int) -> Text:
    """The timeline in bands of at most `width` columns. Lower case is a rank's odd chunks."""
    schedule = timeline.schedule
    unit = 2 + len(str(max(slot.action.micro_batch for slot in timeline.slots[0])))
    rows = []
    for slots in timeline.slots:
        row = [Text(".".ljust(unit), "dim")] * timeline.length
        for action, start, end in slots:
            odd = _is_odd_chunk(schedule, action)
            label = f"{action.kind.lower() if odd else action.kind}{action.micro_batch}"
            style = f"black on {_COLOURS[action.kind][odd]}"
            cells = f"{label.ljust((end - start) * unit - 1, '-')} "
            row[start:end] = (
                Text(cells[at : at + unit], style) for at in range(0, len(cells), unit)
            )
        rows.append(row)
    margin = len(f"rank {schedule.ranks - 1} ")
    band, text = max(1, (width - margin) // unit), Text()
    for first in range(0, timeline.length, band):
        for rank, row in enumerate(rows):
            text.append(
                Text.assemble(f"rank {rank}".ljust(margin), *row[first : first + band], "\n")
            )
        text.append("\n")
    return text


def save_image(timeline: Timeline, path: Path) -> None:
    schedule = timeline.schedule
    inches = 1.2 + 0.2 * timeline.length
    figure = new_figure(min(max(inches, 8), _LARGEST_IMAGE_INCHES), 1.1 + 0.3 * schedule.ranks)
    axes = figure.add_subplot(xlim=(0, timeline.length), ylim=(schedule.ranks - 0.5, -0.5))
    for rank, slots in enumerate(timeline.slots):
        spans = [(start, end - start) for _, start, end in slots]
        colours = [_COLOURS[each.kind][_is_odd_chunk(schedule, each)] for each, _, _ in slots]
        axes.broken_barh(spans, (rank - 0.5, 1), facecolors=colours, edgecolor="white")
        for action, start, end in slots if inches <= _LARGEST_IMAGE_INCHES else ():
            label = f"{action.kind}{action.micro_batch}"
            axes.text((start + end) / 2, rank, label, ha="center", va="center", size=6)
    axes.set_yticks(range(schedule.ranks), [f"rank {rank}" for rank in range(schedule.ranks)])
    axes.set_title(caption(timeline), loc="left", size=9)
    axes.tick_params(labelsize=8)
    figure.tight_layout()
    save_figure(figure, path)


def _is_odd_chunk(schedule: Schedule, action: Action) -> bool:
    return action.stage // schedule.ranks % 2 == 1
