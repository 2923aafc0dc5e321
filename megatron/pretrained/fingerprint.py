"""A trained model's fingerprint: the same wherever it is stored, and quick at any size."""

import hashlib
import math
import re

from torch import Tensor

from megatron.data.files import digest
from megatron.parallel.boxes import Box
from megatron.pretrained.foreign.lazy import Lazy, selected
from megatron.pretrained.foreign.model import ForeignModel
from megatron.pretrained.growth import Grown
from megatron.pretrained.hf.source import HuggingFaceModel
from megatron.pretrained.reader import OwnCheckpoint, Pretrained

_VALUES_A_PLACE = 256
#: A layer's first expert stands for the rest, of which a model may have tens of thousands.
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


def model_fingerprint(source: Pretrained) -> str:
    """A digest of our checksums, or of three short runs of each tensor in Hugging Face's files."""
    if isinstance(source, Grown):  # Its new rows follow from the old ones and the tokenizer.
        return model_fingerprint(source.source)
    if isinstance(source, OwnCheckpoint):
        return source.fingerprint
    if isinstance(source, ForeignModel):
        return source.source.fingerprint
    assert isinstance(source, HuggingFaceModel)
    sampled = (name for name in source.files if not _LATER_EXPERT.search(name))
    return digest({name: _sampled(source.files[name]) for name in sampled})


def _sampled(tensor: Lazy) -> str:
    size, state = math.prod(tensor.shape), hashlib.sha256()
    for start in 0, size // 2, max(0, size - _VALUES_A_PLACE):
        state.update(_run(tensor, start).float().numpy().tobytes())
    return state.hexdigest()


def _run(tensor: Lazy, start: int) -> Tensor:
    """A few values from that place in the flattened tensor. Only their rows are read."""
    if len(tensor.shape) < 2:
        return tensor.whole().flatten()[start : start + _VALUES_A_PLACE]
    rows, *others = tensor.shape
    first, skipped = divmod(start, width := math.prod(others))
    count = min(rows - first, math.ceil((skipped + _VALUES_A_PLACE) / width))
    if count == 1 and len(others) > 1:  # A row of stacked experts is a whole matrix.
        return _run(selected(tensor, (first,)), skipped)
    values = tensor.read(Box((first, *(0 for _ in others)), (count, *others)))
    return values.flatten()[skipped : skipped + _VALUES_A_PLACE]
