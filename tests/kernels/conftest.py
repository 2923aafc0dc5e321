import importlib

import pytest
import torch

from megatron.kernels import cpu, native, reference


@pytest.fixture(params=["reference", *native.instruction_sets()])
def backend(request):
    """Each kernel body that this machine can run, and the device of its tensors."""
    if request.param == "reference":
        yield reference, torch.device("cpu")
    else:
        with native.instruction_set(request.param):
            yield cpu, torch.device("cpu")


@pytest.fixture
def device(backend, monkeypatch):
    """The backend's device, with the differentiable functions switched over to its body."""
    body, device = backend
    for name in "activation", "dropout", "norm", "rotary", "softmax_attention":
        module = importlib.import_module(f"megatron.kernels.{name}")
        monkeypatch.setattr(module, "body", lambda tensor: body)
    return device


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def one_thread():
    """Small tensors gain nothing from more. A test of threads raises the count itself."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
