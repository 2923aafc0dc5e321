"""Quick fingerprints of data files, which tell runs apart before any data is opened."""

import hashlib
from pathlib import Path

from megatron.data.files import digest, open_for_seeking

_BLOCKS = 16
#: A file of records is read whole up to 64 MiB. A blend may have thousands of datasets.
_BLOCK_OF_RECORDS, _BLOCK_OF_DATASETS = 4 << 20, 4 << 10


def data_fingerprint(path: Path) -> str:
    """A hash of a file, of a folder of files, or of the dataset with this prefix."""
    if path.is_file():
        return _sampled(path, _BLOCK_OF_RECORDS)
    files = [Path(f"{path}.idx"), Path(f"{path}.bin")]
    if path.is_dir() and not files[0].exists():
        files = sorted(path.rglob("*"))
    return digest([_sampled(file, _BLOCK_OF_DATASETS) for file in files if file.is_file()])


def _sampled(path: Path, block: int) -> str:
    """A hash of a file's size, and of blocks spread evenly from its first byte to its last."""
    size = path.stat().st_size
    starts = list(range(0, size, block)[: _BLOCKS + 1])
    if len(starts) > _BLOCKS:
        starts = [(size - block) * number // (_BLOCKS - 1) for number in range(_BLOCKS)]
    state = hashlib.sha256(str(size).encode())
    with open_for_seeking(path) as file:
        for start in starts:
            file.seek(start)
            state.update(file.read(block))
    return state.hexdigest()[:32]
