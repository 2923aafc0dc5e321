"""What `megatron inspect` says of a checkpoint of Megatron or DeepSpeed."""

import math
from pathlib import Path

from megatron.checkpoint.inspection import as_flags
from megatron.config.printable import printable
from megatron.optim.rules import WEIGHT
from megatron.parallel.boxes import Box
from megatron.pretrained.foreign.format import MASTER, MOMENTS, Unplaced
from megatron.pretrained.foreign.model import ForeignCheckpoint, ForeignModel
from megatron.pretrained.foreign.names import WORDS

_ROWS_SAMPLED = 64


def examine_foreign(path: Path, quick: bool) -> list[tuple[str, str]]:
    """Reads all that a run would, or if `quick` some rows of each tensor, and describes it."""
    source = ForeignCheckpoint(path)
    args, state = source.args, "weights alone"
    with source.reading():
        has_state = source.format.counters() is not None
    _read(source, [WEIGHT], quick)
    for name, shape in ForeignModel(source, None, 1).buffers.items():
        source.read(name, Box.whole(shape))
    if has_state:
        try:
            _read(source, [MASTER, *MOMENTS], quick)
            state = "weights, masters and Adam's moments"
        except Unplaced as error:
            state = f"weights; {error}"

    parameters = sum(map(math.prod, source.shapes.values()))
    layout = (
        source.format.tp,
        *(args.get(f"{n}_parallel_size", 1) for n in ("pipeline_model", "data")),
    )
    experts = f", EP {source.format.ep}" * (source.format.ep > 1)
    consumed = args.get("consumed_train_samples")
    rows = [
        ("format", source.format.title),
        (
            "iteration",
            f"{source.iteration:,}" + (f", after {consumed:,} samples" if consumed else ""),
        ),
        ("model", f"{parameters:,} parameters in {len(source.shapes)} tensors, with padding"),
        *(("", line) for line in as_flags(source.format.model.architecture())),
        ("tokenizer", f"{args.get('tokenizer_type', 'unknown')}, {source.shapes[WORDS][0]:,} rows"),
        ("state", state),
        ("saved under", "TP {} x PP {} x DP {}{}; any layout loads it".format(*layout, experts)),
    ]
    return [(label, printable(text)) for label, text in rows]


def _read(source: ForeignCheckpoint, kinds: list[str], quick: bool) -> None:
    for name, shape in source.shapes.items():
        whole = Box.whole(shape)
        for box in _some_rows(whole) if quick else whole.bands():
            for kind in kinds:
                source.read(name, box, kind)
            if MASTER in kinds:
                source.check_master(name, box)


def _some_rows(whole: Box) -> list[Box]:
    """Rows from all over a tensor, so that each of its shards is opened."""
    rows, *rest = whole.shape
    numbers = sorted({*range(0, rows, -(-rows // _ROWS_SAMPLED)), rows - 1})
    ones = (1,) * len(rest)
    return (
        [Box((row, *whole.offset[1:]), (*ones, rest[-1])) for row in numbers] if rest else [whole]
    )
