"""Asynchronous saving: training waits only while the state is copied to host memory."""

import time
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from megatron.checkpoint.folder import checkpoint_path
from megatron.checkpoint.retention import remove_old
from megatron.checkpoint.save import save_checkpoint
from megatron.checkpoint.slices import Shards
from megatron.config.errors import UserError
from megatron.config.run import CheckpointConfig
from megatron.data.files import JSON
from megatron.data.tokenizer import Tokenizer
from megatron.parallel.background import in_background
from megatron.parallel.world import World

#: Seconds to wait before each attempt. A shared file system's faults often pass.
_PAUSES = 0, 1, 5
#: Bytes that a rank is taken to write a second, until a save has been timed. It is low on purpose.
_ASSUMED_RATE = 100e6


class Saver:
    """Writes checkpoints on a background thread, one at a time. Every rank makes the same calls."""

    def __init__(
        self, config: CheckpointConfig, tokenizer: Tokenizer, world: World, shards: Shards
    ) -> None:
        """`shards` are views of this rank's state, which each save reads anew."""
        assert config.save
        self._folder, self._config, self._tokenizer = config.save, config, tokenizer
        self._ranks, self._heartbeat = world.background_control(), world.heartbeat
        self._shards = shards
        self._sizes = [shard.box.volume for _, shard in shards]
        self._pending: Future[list[str]] | None = None
        self._durations: list[float] = []
        self._staging: Future[Tensor] | None = None
        if (config.save_interval or config.keep_every) and not config.no_async_save:
            self._staging = in_background(partial(_host_buffer, sum(self._sizes)), "staging")

    @property
    def seconds(self) -> float:
        """How long a save may take."""
        return max(self._durations[-3:], default=4 * sum(self._sizes) / _ASSUMED_RATE)

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.done()

    @property
    def can_overlap(self) -> bool:
        return self._staging is not None

    def start(
        self, iteration: int, run: JSON, buffers: Shards, *, overlap: bool, prune: bool
    ) -> None:
        """Start a save. `buffers` are copies, and without `overlap` shards must not change yet."""
        assert self._pending is None
        started = time.monotonic()
        shards = [*(self._copies() if overlap else self._shards), *buffers]
        path = checkpoint_path(self._folder, iteration)
        self._pending = in_background(lambda: self._save(path, shards, run, prune, started), "save")

    def finish(self) -> list[str] | None:
        """Wait for the save that is under way, if any, and say why its earlier attempts failed.

        If the last failed too, all ranks raise that.
        """
        pending, self._pending = self._pending, None
        if pending is None:
            return None
        self._heartbeat.follow(self._ranks.heartbeat, pending)
        return pending.result()

    def _copies(self) -> Shards:
        assert self._staging
        slots = self._staging.result().split(self._sizes)
        return [
            (kind, shard._replace(values=slot.view(shard.box.shape).copy_(shard.values)))
            for (kind, shard), slot in zip(self._shards, slots, strict=False)
        ]

    def _save(
        self, path: Path, shards: Shards, run: JSON, prune: bool, started: float
    ) -> list[str]:
        failures = []
        for pause in _PAUSES:
            time.sleep(pause)
            try:
                save_checkpoint(path, shards, run, self._tokenizer, self._ranks)
                break
            except UserError as error:
                failures.append(str(error))
        else:
            raise UserError(
                f"{len(failures)} attempts to save {path} failed, and the checkpoints before it "
                f"are intact. {failures[0]}"
            )
        if self._config.keep_last and prune:
            with self._ranks.together():
                if self._ranks.rank == 0:
                    spared = self._config.keep_every, self._config.rollback_reach
                    remove_old(self._folder, self._config.keep_last, *spared)
        self._durations.append(time.monotonic() - started)
        return failures


def _host_buffer(size: int) -> Tensor:
    """A buffer whose pages are touched, since page faults would slow the first copy severalfold.

    It is not pinned: torch rounds pinned memory up to a power of two.
    """
    buffer = torch.empty(size, dtype=torch.float32)
    np.copyto(buffer.numpy(), 0)  # torch would start a second pool of threads
    return buffer
