from types import ModuleType

import numpy as np
from numpy.typing import NDArray

# csrc/module.cpp
interface: int

# csrc/indexes.cpp
def packed_size(
    lengths: NDArray[np.int32], offsets: NDArray[np.int64], token_bytes: int, /
) -> int: ...
def shuffle(values: NDArray[np.uint32], bit_generator: object) -> None: ...
def fill_sample_starts(
    lengths: NDArray[np.int32],
    document_order: NDArray[np.uint32],
    seq_length: int,
    starts: NDArray[np.uint32],
) -> None: ...
def deal_blend(
    weights: NDArray[np.float64], taken: NDArray[np.int64], items: NDArray[np.int64]
) -> NDArray[np.int64]: ...

# csrc/mapped_file.cpp
def map_file(descriptor: int, size: int, /) -> NDArray[np.uint8]: ...

# csrc/targets/targets.cpp
instruction_sets: dict[str, ModuleType]
cpu_is_intel: bool
cpu_has_bfloat16: bool

def set_threads(threads: int, /) -> None: ...

# csrc/heap.cpp
def keep_freed_memory() -> bool: ...
