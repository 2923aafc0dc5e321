"""One sharded model on its ranks, and the checks of its kernels."""
