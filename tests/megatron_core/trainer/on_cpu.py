"""Points megatron-core's uses of CUDA at the CPU. None of its maths is replaced."""

import contextlib
import functools
import multiprocessing

import torch
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker


def use_cpu():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    torch.cuda.get_rng_state = torch.get_rng_state
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.Tensor.type = _cuda_type
    for name in "tensor", "zeros", "ones", "empty", "arange":
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    filesystem_async._get_write_results_queue = _results_queue


@functools.cache
def _results_queue():
    """megatron-core would spawn its process, which takes seconds to import everything again."""
    return multiprocessing.get_context("fork").Manager().Queue()


def _cuda_type(tensor, *arguments, real=torch.Tensor.type):
    """The optimizers tell dtypes apart by names such as `torch.cuda.FloatTensor`."""
    return real(tensor, *arguments) if arguments else real(tensor).replace(".", ".cuda.")


def _on_cpu(factory):
    @functools.wraps(factory)
    def create(*arguments, device=None, **options):
        return factory(*arguments, device="cpu" if device == "cuda" else device, **options)

    return create
