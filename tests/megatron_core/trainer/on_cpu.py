"""Points megatron-core's uses of CUDA at the CPU. None of its maths is replaced."""

import contextlib
import copy
import functools
import multiprocessing

import torch
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
from megatron.core.transformer.moe import moe_utils, token_dispatcher
from megatron.core.transformer.torch_norm import WrappedTorchNorm


def use_cpu():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    torch.cuda.get_rng_state = torch.get_rng_state
    torch.cuda.Stream = torch.cuda.current_stream = _Stream
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    torch.Tensor.type = _cuda_type
    for name in "tensor", "zeros", "ones", "empty", "arange":
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    filesystem_async._get_write_results_queue = _results_queue
    moe_utils.te_general_gemm = None  # Without Transformer Engine it is left undefined.
    token_dispatcher.maybe_move_tensor_to_cpu = _to_host
    WrappedTorchNorm.__new__ = _norm


def _to_host(values, as_numpy=False, **_):
    return values.numpy() if as_numpy and torch.is_tensor(values) else values


def _norm(cls, config, *arguments, real=WrappedTorchNorm.__new__, **options):
    """PyTorch's norms serve under sequence parallelism too, if their gradients are summed."""
    whole = copy.copy(config)
    whole.sequence_parallel = False
    norm = real(cls, whole, *arguments, **options)
    for weight in norm.parameters():
        weight.sequence_parallel = config.sequence_parallel
    return norm


class _Stream:
    """The all-to-all dispatcher copies its counts to the host on one. There is nothing to await."""

    def record_event(self, *_):
        return self

    wait_stream = synchronize = record_event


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
