"""The data's lines in the start-up summary."""

from megatron.config.plural import counted
from megatron.data.blend import normalize
from megatron.data.history import History
from megatron.data.stream import BlendedStream

_LISTED_SOURCES = 4


def describe_stream(
    label: str, stream: BlendedStream, target: int, seq_length: int, left_out: int
) -> list[str]:
    """One line, and for a training blend one more for each of its most repeated sources."""
    sources = stream.sources
    positions = stream.positions(max(target, stream.phase.start))
    epochs = [n * seq_length / each.tokens for n, each in zip(positions, sources, strict=True)]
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
    """A line on how the blend differs from the checkpoint's. Rewritten data counts as new."""
    if not past.phases or stream.phase == past.phases[-1]:
        return []
    now = set(stream.phase.sources)
    new = sum(number >= len(past.sources) for number in now)
    dropped = len(set(past.phases[-1].sources) - now)
    return [
        f"  the blend changes at sample {past.consumed:,}; sources: {len(now) - new} continued, "
        f"{new} new, {dropped} dropped"
    ]
