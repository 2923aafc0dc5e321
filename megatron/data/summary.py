"""The data's lines in the start-up summary."""

from megatron.config.plural import counted
from megatron.data.blend import normalize
from megatron.data.history import History
from megatron.data.stream import BlendedStream

_LISTED_SOURCES = 4


def describe_stream(label: str, stream: BlendedStream, target: int, left_out: int) -> list[str]:
    """One line, and for a training blend one more for each of its most repeated sources."""
    sources = stream.sources
    positions = stream.estimated_positions(target)
    epochs = [each.epochs_at(n) for n, each in zip(positions, sources, strict=True)]
    size = f"{sum(source.tokens for source in sources):,} tokens"
    if len(sources) == 1:
        origin, repeats = sources[0].dataset.prefix.name, f"{epochs[0]:,.2f} epochs"
    else:
        origin, repeats = f"{len(sources)} sources", f"up to {max(epochs):,.2f} epochs"
    line = f"{label}: {counted(target, 'sample')} from {origin} ({size}, {repeats})"
    lines = [f"{line}; {left_out} more have no documents here" if left_out else line]

    if len(sources) > 1 and label.startswith("train"):
        ranked = sorted(range(len(sources)), key=lambda slot: -epochs[slot])
        shares = normalize(stream.phase.shares)
        lines += [
            f"  {shares[slot]:.2%} {sources[slot].dataset.prefix} "
            f"({sources[slot].tokens:,} tokens, {epochs[slot]:,.2f} epochs)"
            for slot in ranked[:_LISTED_SOURCES]
        ]
        if rest := ranked[_LISTED_SOURCES:]:
            repeated = sum(epochs[slot] > 1 for slot in rest)
            lines.append(f"  and {len(rest)} more, of which {repeated} repeat")
    return lines


def describe_resume(stream: BlendedStream, past: History) -> list[str]:
    """How the blend and the length differ from the checkpoint's. Rewritten data counts as new."""
    if not past.phases or stream.phase == past.phases[-1]:
        return []
    history = stream.history(past.consumed)
    before, now = ({*map(history.origin, each.phases[-1].sources)} for each in (past, history))
    new = sum(number >= len(past.sources) for number in now)
    sources = f"sources: {len(now) - new} continued, {new} new, {len(before - now)} dropped"
    what = "blend" if history.seq_length == past.seq_length else "sequence length"
    lines = [f"  the {what} changes at sample {past.consumed:,}; {sources}"]
    if history.seq_length > past.seq_length and len(now) > new:
        lines.append(
            f"  until its epoch ends, a continued source joins unread samples of "
            f"{past.seq_length:,} tokens, so its long documents have gaps"
        )
    return lines
