"""A trained model's fingerprint: the same wherever it is stored, and quick at any size."""

import hashlib

from safetensors import safe_open

from megatron.data.files import digest
from megatron.pretrained.foreign.model import ForeignModel
from megatron.pretrained.growth import Grown
from megatron.pretrained.hf.source import HuggingFaceModel
from megatron.pretrained.reader import OwnCheckpoint, Pretrained

_VALUES_A_PLACE = 256


def model_fingerprint(source: Pretrained) -> str:
    """A digest of our checksums, or of three short runs of each tensor in Hugging Face's files."""
    if isinstance(source, Grown):  # Its new rows follow from the old ones and the tokenizer.
        return model_fingerprint(source.source)
    if isinstance(source, OwnCheckpoint):
        return source.fingerprint
    if isinstance(source, ForeignModel):
        return source.source.fingerprint
    assert isinstance(source, HuggingFaceModel)
    samples = {}
    for path in set(source.files.values()):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                flat, state = file.get_tensor(name).view(-1), hashlib.sha256()
                for start in 0, len(flat) // 2, max(0, len(flat) - _VALUES_A_PLACE):
                    state.update(flat[start : start + _VALUES_A_PLACE].float().numpy().tobytes())
                samples[name] = state.hexdigest()
    return digest(samples)
