"""The update on the host, of masters whose gradients and working weights are on a GPU.

The buckets are cut into chunks. While the host updates one, the GPU takes the new weights of the
chunk before and sends the gradients of the chunk after. The host waits only for those gradients,
which have mostly arrived, and just a few chunks are ever in pinned memory.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatron.optim.master import MasterState
from megatron.optim.rules import UpdateStep

#: In elements. Its update takes milliseconds, so the calls between two chunks cost little.
_CHUNK = 1 << 23


def update_on_host(updates: Sequence[tuple[MasterState, UpdateStep]]) -> None:
    chunks = [
        (master, step, slice(start, start + _CHUNK))
        for master, step in updates
        for start in range(0, len(master.weights), _CHUNK)
    ]
    downloads = (_start_download(master.bucket.owned_grads[chunk]) for master, _, chunk in chunks)
    arriving = next(downloads, None)
    for master, step, chunk in chunks:
        assert arriving is not None
        gradients, arriving = arriving, next(downloads, None)
        working = master.bucket.owned_values[chunk]
        staged = _on_host(working)
        master.update_chunk(chunk, gradients(), staged, step)
        working.copy_(staged, non_blocking=True)
        if chunk.stop >= len(master.weights):
            master.finish_update()


def _start_download(source: Tensor) -> Callable[[], Tensor]:
    """Returns a function that waits for the copy, and gives it."""
    if not source.is_cuda:
        return lambda: source
    copy, arrived = _on_host(source).copy_(source, non_blocking=True), torch.cuda.Event()
    arrived.record()

    def wait() -> Tensor:
        arrived.synchronize()
        return copy

    return wait


def _on_host(like: Tensor) -> Tensor:
    """Pinned memory comes from torch's cache, which reuses it only once a copy has left it."""
    return torch.empty_like(like, device="cpu", pin_memory=like.is_cuda)
