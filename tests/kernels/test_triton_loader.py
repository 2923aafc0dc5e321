import os

import pytest

from megatron.kernels import triton_loader


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """Where the loader should send Triton's cache."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / f"megatron-triton-{os.getuid()}"


def test_the_cache_is_private_and_on_the_node(cache):
    triton_loader.keep_cache_on_node()
    assert os.environ["TRITON_CACHE_DIR"] == str(cache)
    assert cache.stat().st_mode & 0o777 == 0o700


def test_a_cache_that_the_user_chose_stays(cache):
    os.environ["TRITON_HOME"] = "elsewhere"
    triton_loader.keep_cache_on_node()
    assert "TRITON_CACHE_DIR" not in os.environ
