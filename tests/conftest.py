import gc
import os
import sys
from pathlib import Path

# Tests share the cores, so an idle thread must not spin. OpenMP reads this when torch loads it.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Otherwise every process that a test starts would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Tests get a cache of their own, but models need not be fetched anew for it.
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which torch may do first.


@pytest.fixture(scope="session")
def megatron_data():
    """The public dataset that Megatron-DeepSpeed wrote, and golden values from its code."""
    folder = Path(__file__).parents[2] / "shared/data/megatron"
    if not folder.is_dir():
        pytest.skip("../shared/data/megatron is absent")
    return folder


@pytest.fixture(scope="session", autouse=True)
def cache_outside_home(tmp_path_factory):
    """Sample indexes go under ~/.cache unless a flag says otherwise."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_collection_finish():
    """Otherwise each full garbage collection walks over torch and transformers again."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings report each object that outlives them as a leak.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
