"""What `megatron inspect` says of a checkpoint."""

import itertools
import math
import textwrap
from collections.abc import Iterator

from megatron.checkpoint.load import Checkpoint
from megatron.checkpoint.manifest import TOKENIZER_FOLDER
from megatron.config.fields import flag_name
from megatron.config.plural import counted
from megatron.data.files import JSON, printable
from megatron.data.tokenizer import load_saved_tokenizer
from megatron.optim.rules import BUFFER


def describe_checkpoint(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    run, tensors = checkpoint.manifest.run, checkpoint.manifest.tensors.values()
    weights = [tensor for tensor in tensors if BUFFER not in tensor.kinds]
    parameters = sum(math.prod(tensor.shape) for tensor in weights)
    kinds = dict.fromkeys(kind for tensor in tensors for kind in tensor.kinds)
    size = sum(file.stat().st_size for file in checkpoint.files)
    counters, flags = run["counters"], run["flags"]
    yield "iteration", f"{counters['iteration']:,}"
    if lengths := _lengths(run["itinerary"]):
        yield "sequences", lengths
    yield "model", f"{parameters:,} parameters in {len(weights)} tensors"
    yield from (("", line) for line in as_flags(run["architecture"]))
    if checkpoint.own_layers:
        yield "own layers", printable(", ".join(checkpoint.own_layers))
    for flag, model in (run.get("identity") or {}).get("models", {}).items():
        yield "trained with", printable(f"{flag_name(flag)} {model['name']}")
    if origin := flags.get("imported_from"):
        yield "imported", printable(f"from {origin}")
    yield "tokenizer", "{kind}, {vocab_size:,} ids, end {eod}".format(**run["tokenizer"])
    ranks = counted(len(checkpoint.files), "rank")
    yield "state", f"{', '.join(kinds)}; {size:,} bytes from {ranks}"
    layout = (flags.get(f"{axis}_model_parallel_size", 1) for axis in ("tensor", "pipeline"))
    yield "saved under", "TP {} x PP {}; any layout loads it".format(*layout)


def _lengths(spans: list[JSON]) -> str | None:
    """The sequence lengths of a run that has had several."""
    changes = [
        f"{span['seq_length']:,} from iteration {span['iterations'] + 1:,}"
        for before, span in itertools.pairwise(spans)
        if span.get("seq_length") != before.get("seq_length")
    ]
    return f"{spans[0]['seq_length']:,} tokens, then {', '.join(changes)}" if changes else None


def as_flags(architecture: dict[str, object]) -> list[str]:
    flags = [k if value is True else f"{k}={value}" for k, value in architecture.items() if value]
    lines = textwrap.wrap(" ".join(flags), 80, break_on_hyphens=False)
    return [line.replace("=", " ") for line in lines]  # the sign kept each value with its flag


def check_checkpoint(checkpoint: Checkpoint) -> None:
    load_saved_tokenizer(checkpoint.path / TOKENIZER_FOLDER, checkpoint.manifest.run["tokenizer"])
    checkpoint.check_values()
