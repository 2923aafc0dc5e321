"""Keeps a CPU training loop from paying for its memory again at every step."""

from megatron.kernels.native import extension


def keep_freed_memory() -> bool:
    """Have this process reuse freed memory instead of returning it to the operating system.

    By default glibc unmaps a large tensor when it is freed, and the next one faults in every page
    anew. Returns False where the C library is another.
    """
    return extension().keep_freed_memory()
