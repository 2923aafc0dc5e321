"""What `megatron inspect` says of a checkpoint."""

import math
from collections.abc import Iterator

from megatron.checkpoint.load import Checkpoint
from megatron.checkpoint.manifest import TOKENIZER_FOLDER
from megatron.data.tokenizer import load_saved_tokenizer


def describe_checkpoint(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    run, tensors = checkpoint.manifest.run, checkpoint.manifest.tensors.values()
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    kinds = dict.fromkeys(kind for tensor in tensors for kind in tensor.slices)
    size = sum(file.stat().st_size for file in checkpoint.files)
    counters, flags = run["counters"], run["flags"]
    yield "iteration", f"{counters['iteration']:,}"
    yield "model", f"{parameters:,} parameters in {len(tensors)} tensors"
    yield "", ", ".join(f"{name} {value}" for name, value in run["architecture"].items())
    yield "tokenizer", "{kind}, {vocab_size:,} ids, end {eod}".format(**run["tokenizer"])
    yield "state", f"{', '.join(kinds)}; {size:,} bytes from {len(checkpoint.files)} ranks"
    layout = (flags.get(f"{axis}_model_parallel_size", 1) for axis in ("tensor", "pipeline"))
    yield "saved under", "TP {} x PP {}; any layout loads it".format(*layout)


def check_checkpoint(checkpoint: Checkpoint) -> None:
    load_saved_tokenizer(checkpoint.path / TOKENIZER_FOLDER, checkpoint.manifest.run["tokenizer"])
    checkpoint.check_values()
