import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from megatron.kernels import triton_loader

WITHOUT_A_COMPILER = """
import torch
from megatron import kernels

x = torch.ones(1, 8, 2, 64, device="cuda")
y = kernels.bias_activation(x, None, kernels.Activation("relu"))
print(kernels.body(x).__name__, kernels.attention(x, x, y, kernels.Scores(1), "auto").mean().item())
"""


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """Where the loader should send Triton's cache."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / f"megatron-triton-{os.getuid()}"


def test_without_triton_it_warns_once(cache, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "megatron.kernels.gpu", None)
    assert [triton_loader.triton_bodies(torch.device("meta")) for _ in range(2)] == [None, None]
    assert caplog.text.count("Triton cannot run here") == 1


@pytest.mark.gpu
def test_without_a_c_compiler_the_pytorch_bodies_run(tmp_path):
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_A_COMPILER],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CC": str(tmp_path / "absent"), "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert run.stdout.split() == ["megatron.kernels.reference", "1.0"], run.stderr
    assert run.stderr.count("Triton cannot run here") == 1


def test_the_cache_is_private_and_on_the_node(cache):
    triton_loader.keep_cache_on_node()
    assert os.environ["TRITON_CACHE_DIR"] == str(cache)
    assert cache.stat().st_mode & 0o777 == 0o700


def test_a_cache_that_the_user_chose_stays(cache):
    os.environ["TRITON_HOME"] = "elsewhere"
    triton_loader.keep_cache_on_node()
    assert "TRITON_CACHE_DIR" not in os.environ
