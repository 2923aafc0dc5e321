import functools

import pytest

from tests.harness import perturbed, train


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A checkpoint for the given flags, with weights large enough for positions to matter."""

    @functools.cache
    def checkpoint(flags=""):
        folder = tmp_path_factory.mktemp("trained")
        run = "--train-iters 1 --init-method-std 0.3 --max-position-embeddings 160"
        train(run, flags, f"--save {folder}", customize=perturbed)
        return folder

    return checkpoint
