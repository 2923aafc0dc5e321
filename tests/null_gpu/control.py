"""Talks to the null GPU that this process runs on. It loads without torch and the package."""

import contextlib
import ctypes
import os
import tempfile

from tests.null_gpu.log import Log, Reader

_library = ctypes.CDLL(None)
_recordings = []


def is_active():
    return hasattr(_library, "null_gpu_mark")


def mark(text):
    _library.null_gpu_mark(text.encode())


@contextlib.contextmanager
def failing_capture(number=1):
    """The capture that begins `number` captures from now is invalidated at its first launch."""
    _library.null_gpu_fail_capture(ctypes.c_size_t(number))
    try:
        yield
    finally:
        _library.null_gpu_fail_capture(ctypes.c_size_t(0))


@contextlib.contextmanager
def recording():
    """Yields a log that is filled on leaving. One within another knows what the outer has seen."""
    with contextlib.ExitStack() as stack:
        whole = _recordings[0] if _recordings else stack.enter_context(_logging())
        log, start = Log(), len(whole())
        yield log
        log += whole()[start:]


@contextlib.contextmanager
def _logging():
    """Yields a function that returns all calls so far."""
    calls, reader = [], Reader()
    with tempfile.NamedTemporaryFile("r") as file:

        def whole():
            calls.extend(map(reader.parse, file))
            return calls

        _library.null_gpu_log_to(file.name.encode())
        _recordings.append(whole)
        try:
            yield whole
        finally:
            _recordings.clear()
            _library.null_gpu_log_to(None)


def fake_other_ranks(ranks):
    """Lets this process play rank 0 of one of our jobs."""
    from megatron.parallel.group import Group

    fake_process_groups(ranks)
    # A faked message would be unpickled from whatever its buffer held.
    Group._over_tree = lambda group, name, work, alone: alone


def fake_process_groups(ranks):
    """NCCL needs no other rank here, and Gloo is faked."""
    import torch.distributed as dist
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    os.environ["TORCH_NCCL_RANKS_PER_ROOT"] = str(ranks)  # Or it waits for other roots.
    dist.init_process_group("fake", rank=0, world_size=ranks, store=dist.HashStore())
    new_group = dist.new_group

    def without_gloo(ranks, timeout, backend, *more, **options):
        backend = (backend or "nccl").replace("gloo", "fake")
        return new_group(ranks, timeout, backend, *more, **options)

    dist.new_group = without_gloo
