"""The pipe to the process in which the wandb library runs.

That library starts threads and a server, hooks the exit, may prompt for a key, and waits on the
network. In a process of its own it can neither slow a step nor keep a job from ending.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from megatron.config.notices import log
from megatron.data.files import JSON
from megatron.launch import signals

_SCRIPT = Path(__file__).with_name("wandb_process.py")
_LARGEST_BACKLOG = 1 << 26


class WandbPipe:
    """Sends messages to wandb_process.py, and never waits for it until `close`."""

    def __init__(self) -> None:
        # A signal to the whole job must leave it to finish the run.
        with signals.blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", _SCRIPT], stdin=subprocess.PIPE, start_new_session=True
            )
        assert self._process.stdin
        self._pipe = self._process.stdin.fileno()
        os.set_blocking(self._pipe, False)
        self._backlog, self._has_failed = bytearray(), False

    def send(self, message: JSON) -> None:
        if self._has_failed:
            return
        self._backlog += json.dumps(message).encode() + b"\n"
        # Without the process, a write would raise BrokenPipeError.
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            del self._backlog[: os.write(self._pipe, self._backlog)]
        if self._process.poll() is not None or len(self._backlog) > _LARGEST_BACKLOG:
            self._has_failed = True
            log.error("wandb takes no more records. The run goes on without it.")

    def close(self, seconds: float) -> None:
        """Gives wandb this long to finish."""
        with self._process:
            try:
                if not self._has_failed:
                    self._process.communicate(bytes(self._backlog), seconds)
            except subprocess.TimeoutExpired:
                log.error("wandb has not finished in time. `wandb sync` uploads what it has kept.")
            finally:
                self._process.kill()
