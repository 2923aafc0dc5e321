"""Random inputs of a run's own shape, on which an attention kernel is checked and timed.

The reference would need too much memory for that shape. But attention is causal, so the first
positions of the first samples are a small problem of their own, if the output's gradient is zero
elsewhere. The reference solves only that, and the rest of a candidate's results must be finite.

In a zig-zag even a chunk's first query sees too many keys for one wrong key to show. So the chunks
of a short sequence are compared, and the results for the rank's own chunks must be finite.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from megatron.kernels import dispatch, reference
from megatron.kernels.attention import choice
from megatron.kernels.attention.chunks import Chunk, zigzag_chunks
from megatron.kernels.attention.function import self_attention
from megatron.kernels.attention.kernel import AttentionKernel
from megatron.kernels.attention.library import documents_of
from megatron.kernels.attention.problem import Problem
from megatron.kernels.check import Verdict, cause_of, checked_cap, without_tf32
from megatron.kernels.function import run_backward
from megatron.kernels.philox import Dropout, random_key
from megatron.kernels.specs import QKV, AttentionOptions

#: The part that is compared. It crosses two edges of the largest tile.
_SAMPLES, _POSITIONS = 2, 320
#: The length of a compared chunk, which starts and ends inside a tile.
_CHUNK = 144
#: A longer window is checked at this length, so that it hides whole tiles of that part.
_CHECKED_WINDOW = 100
#: Rounding stays below a third of these, and a wrong mask or tile is far above them.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


class Case(ABC):
    """Random inputs for a problem, with the reference's results to judge a kernel by."""

    _problem: Problem

    @abstractmethod
    def run(self, kernel: AttentionKernel) -> list[Tensor]:
        """Run the kernel as training would, which is what is timed."""

    @abstractmethod
    def _measure(self, kernel: AttentionKernel) -> float:
        """The kernel's error."""

    def verdict(self, kernel: AttentionKernel) -> Verdict:
        """Whether the kernel runs, and how far it is from the reference."""
        dtype, is_exact = self._problem.dtype, torch.get_float32_matmul_precision() == "highest"
        tolerance = _TOLERANCES[dtype if is_exact or dtype != torch.float32 else torch.float16]
        try:
            error = self._measure(kernel)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # No one type covers Triton's and the libraries' refusals.
            return Verdict(math.inf, f"cannot run ({cause_of(failure)})")
        fault = f"differs from PyTorch's by {error:.1e}" if error > tolerance else None
        return Verdict(error, fault)


def case_of(problem: Problem) -> Case:
    return _WholeCase(problem) if problem.zigzag_ranks == 1 else _ZigzagCase(problem)


class _WholeCase(Case):
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        device, dtype, (groups, sharing, channels, _), samples, positions, *_ = problem
        generator = torch.Generator(device).manual_seed(0)
        self._qkv, self._grad = (
            torch.zeros(samples, positions, groups * slots * channels, dtype=dtype, device=device)
            for slots in (sharing + 2, sharing)
        )
        self._qkv.normal_(generator=generator)
        self._grad[:_SAMPLES, :_POSITIONS].normal_(generator=generator)
        self._options = _options(problem)
        self._checked_options = _for_check(self._options, problem)
        self._expected = self._reference_results()

    def run(self, kernel: AttentionKernel) -> list[Tensor]:
        return self._results(self._qkv, self._grad, self._options, kernel)

    def _measure(self, kernel: AttentionKernel) -> float:
        actual = self._results(self._qkv, self._grad, self._checked_options, kernel)
        return _error(actual, self._expected, self._problem.heads.channels)

    def _reference_results(self) -> list[Tensor]:
        qkv, grad = (x[:_SAMPLES, :_POSITIONS].float() for x in (self._qkv, self._grad))
        options = self._checked_options
        if options.document_start is not None:
            options = options._replace(document_start=options.document_start[:_SAMPLES])
        with dispatch.substituted(self._problem.device, reference), without_tf32():
            return self._results(qkv, grad, options, choice.SOFTMAX)

    def _results(
        self, qkv: Tensor, grad: Tensor, options: AttentionOptions, kernel: AttentionKernel
    ) -> list[Tensor]:
        """The output, and the input's gradient if the run needs it."""
        qkv = qkv.detach().requires_grad_(self._problem.has_backward)
        out = self_attention(qkv, self._problem.heads, options, kernel)
        if qkv.requires_grad:  # As in a run, on this thread: cuDNN keeps its plans by thread.
            run_backward(out, grad, builds_graphs=False)
        return [out.detach(), *([] if qkv.grad is None else [qkv.grad])]


class _Call(NamedTuple):
    inputs: QKV
    grad: Tensor
    options: AttentionOptions


class _ZigzagCase(Case):
    def __init__(self, problem: Problem) -> None:
        self._problem, self._generator = problem, torch.Generator(problem.device).manual_seed(0)
        size, rank, ranks = problem.queries, problem.zigzag_rank, problem.zigzag_ranks
        options = _options(problem._replace(positions=2 * ranks * size))
        chunks = zigzag_chunks(rank, ranks, size, options)
        self._own = [self._call(problem.samples, chunk, options) for chunk in chunks]

        # Triton builds another binary for lengths that 16 divides, and for the first chunk.
        samples, size = min(problem.samples, _SAMPLES), _CHUNK + size % 16
        options = _options(problem._replace(samples=samples, positions=3 * size))
        options = _for_check(options, problem)
        self._checked = [self._call(samples, Chunk.of(n, size, options), options) for n in (0, 2)]
        exact = tree_map_only(Tensor, _widened, self._checked)
        with dispatch.substituted(problem.device, reference), without_tf32():
            self._expected = self._results(exact, choice.SOFTMAX)

    def run(self, kernel: AttentionKernel) -> list[Tensor]:
        return self._results(self._own, kernel)

    def _measure(self, kernel: AttentionKernel) -> float:
        actual, channels = self._results(self._checked, kernel), self._problem.heads.channels
        overflows = torch.stack([_overflow(x) for x in self.run(kernel)])
        return max(_error(actual, self._expected, channels), overflows.max().item())

    def _call(self, samples: int, chunk: Chunk, options: AttentionOptions) -> _Call:
        device, dtype, (groups, sharing, channels, _), *_ = self._problem
        queries, keys = (chunk.size, groups * sharing), (len(chunk.keys), groups)
        query, key, value, grad = (
            torch.randn(
                samples, *n, channels, dtype=dtype, device=device, generator=self._generator
            )
            for n in (queries, keys, keys, queries)
        )
        return _Call((query, key, value), grad, chunk.narrow(options))

    def _results(self, calls: list[_Call], kernel: AttentionKernel) -> list[Tensor]:
        results = []
        for inputs, grad, options in calls:
            kept = kernel.forward(inputs, options)
            results.append(kept[0])
            if self._problem.has_backward:
                results += kernel.backward(grad, inputs, kept, options, None)
        return results


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def _for_check(options: AttentionOptions, problem: Problem) -> AttentionOptions:
    """With a cap and a window that a short sequence feels. No kernel compiles their sizes in."""
    window = problem.window
    if window and not (problem.is_fixed and window >= problem.positions):
        window = min(window, _CHECKED_WINDOW)
    return options._replace(window=window, soft_cap=checked_cap(problem.soft_cap))


def _options(problem: Problem) -> AttentionOptions:
    device, (groups, sharing, channels, _) = problem.device, problem.heads
    options = AttentionOptions(
        channels**-0.5, first_head=3, window=problem.window, soft_cap=problem.soft_cap
    )
    if problem.dropout:
        dropout = Dropout(problem.dropout, random_key(0, "trial"), first_sample=5)
        options = options._replace(dropout=dropout)
    if problem.has_alibi:
        slopes = torch.logspace(-1, -8, groups * sharing, base=2, device=device)
        options = options._replace(alibi_slopes=slopes)
    if problem.has_documents:
        # A short document, whose length differs between samples, and then about four long ones.
        columns, samples = torch.arange(problem.positions), torch.arange(problem.samples)[:, None]
        is_first = (columns == 7 + samples) | (columns % max(200, problem.positions // 4) == 0)
        starts = (columns * is_first).cummax(1).values.to(device, torch.int32)
        options = options._replace(document_start=starts, documents=documents_of(is_first, device))
    return options


def _error(actual: list[Tensor], expected: list[Tensor], channels: int) -> float:
    """The error of the worst head of any token, relative to its own size plus the mean size.

    NaN gives inf. Beyond the part that is compared, it looks only for NaN and infinity.
    """
    errors = []
    for ours, theirs in zip(actual, expected, strict=True):
        compared = ours[: len(theirs), : theirs.shape[1]]
        difference = (compared - theirs).reshape(-1, channels).norm(dim=1)
        size = theirs.reshape(-1, channels).norm(dim=1)
        errors.append((difference / (size + size.mean())).nan_to_num(math.inf).max())
        errors.append(_overflow(ours))
    return torch.stack(errors).max().item()


def _overflow(x: Tensor) -> Tensor:
    """0 if all elements are finite, and else inf."""
    return (0 * x.sum(dtype=torch.float32)).nan_to_num(math.inf)
