"""What is particular to the Triton bodies. Without a GPU they run in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron.kernels import reference
from tests.kernels.triton_calls import calls

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
gpu = pytest.importorskip("megatron.kernels.gpu")

ROOT = Path(__file__).parents[2]
# The interpreter is slow, and rounds to bf16 wrongly. The fp16 calls have fp32 tensors too.
DTYPES = [torch.float16] if DEVICE == "cpu" else [torch.float16, torch.bfloat16, torch.float32]
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@pytest.fixture(autouse=True)
def silent_infinities():
    with np.errstate(all="ignore"):
        yield


def results(body, name, arguments):
    """What a kernel returns, then its arguments afterwards. Softmax may overwrite its first."""
    returned = getattr(body, name)(*arguments)
    returned = returned if isinstance(returned, tuple) else (returned,)
    kept = arguments[1:] if name.startswith("softmax") else arguments
    return [value for value in (*returned, *kept) if isinstance(value, torch.Tensor)]


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        tolerance = TOLERANCES.get(theirs.dtype, 2e-5)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance / 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("label", calls(torch.float32, "cpu"))
def test_matches_the_reference_across_tile_edges(label, dtype):
    actual = results(gpu, *calls(dtype, DEVICE)[label])
    assert_same(actual, results(reference, *calls(dtype, DEVICE)[label]))


def test_every_kernel_compiles_for_ampere_and_hopper():
    run = subprocess.run(
        [sys.executable, "-Werror", "-m", "tests.kernels.triton_compile"],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert {"80 _adamw", "90 _adamw"} <= set(run.stdout.splitlines())


def test_every_function_of_the_reference_has_a_body_and_a_call():
    functions = {
        name
        for name, value in vars(reference).items()
        if getattr(value, "__module__", None) == reference.__name__ and not name.startswith("_")
    }
    assert functions == set(gpu.__all__) == {name for name, _ in calls(torch.half, "cpu").values()}
