"""Writes TensorBoard's events. A `SummaryWriter` would not do: a failed write kills its thread."""

import io
import os
import socket
import time
from pathlib import Path
from typing import Any

from megatron.training.log_files import LogFile


class EventFile:
    """A new event file in `folder`, to which each `flush` appends all its events or none."""

    def __init__(self, folder: Path) -> None:
        # These are slow to import.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
        from torch.utils.tensorboard import summary

        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        writer = f"{seconds:010}.{socket.gethostname()}.{os.getpid()}.{nanoseconds:09}"
        self._file = LogFile(folder / f"events.out.tfevents.{writer}")
        self._pending = io.BytesIO()
        self._event, self._records, self._summary = Event, RecordWriter(self._pending), summary
        self._add(file_version="brain.Event:2")
        self._header_bytes = self._pending.tell()

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self._add(summary=self._summary.scalar(tag, value), step=step)

    def add_text(self, tag: str, text: str, step: int) -> None:
        self._add(summary=self._summary.text(tag, text), step=step)

    def flush(self) -> None:
        """Write the pending events. A full disk loses them, but the header waits for room."""
        if self._file.append(self._pending.getvalue()):
            self._header_bytes = 0
        self._pending.seek(self._header_bytes)
        self._pending.truncate()

    def close(self) -> None:
        self._file.close()

    def _add(self, **fields: Any) -> None:
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())
