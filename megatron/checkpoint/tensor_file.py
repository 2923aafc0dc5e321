"""Writes safetensors files as a stream.

The library's writer holds the GIL throughout, wants every tensor on the host at once, and hides why
a write failed.
"""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from megatron.data.files import JSON, flush_to_disk
from megatron.parallel.boxes import Shape

DTYPE_CODES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
#: One for all tensors, or each one's by its name.
Dtypes = torch.dtype | Mapping[str, torch.dtype]


def write_tensors(
    path: Path, shapes: Mapping[str, Shape], dtype: Dtypes, values: Iterable[Tensor]
) -> None:
    """Write one file from `values`: all elements in order, cut anywhere, on the host in `dtype`."""
    try:
        with path.open("wb") as file:
            file.write(_header(shapes, dtype))
            for part in values:
                file.write(part.contiguous().view(-1).view(torch.uint8).numpy().data)
            flush_to_disk(file)
    except OSError as error:
        raise OSError(error.errno, error.strerror, error.filename or str(path)) from None


def _header(shapes: Mapping[str, Shape], dtypes: Dtypes) -> bytes:
    table: dict[str, JSON] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        dtype = dtypes if isinstance(dtypes, torch.dtype) else dtypes[name]
        start, end = end, end + dtype.itemsize * math.prod(shape)
        table[name] = {"dtype": DTYPE_CODES[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(table).encode()
    text += b" " * (-len(text) % 8)  # so that the values are aligned when mapped
    return len(text).to_bytes(8, "little") + text
