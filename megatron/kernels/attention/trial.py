"""Chooses a run's attention kernels on the card: each candidate is checked, and then timed.

Which kernel is fastest depends on the card, and any of them might be wrong on a new one. So at the
start of a run each candidate gets random inputs of the run's own shape, which makes the binary or
plan that is checked the one that the run gets.

The reference would need too much memory for that shape. But attention is causal, so the first
positions of the first samples are a small problem of their own, if the output's gradient is zero
elsewhere. The reference solves only that, and the rest of a candidate's results must be finite.

The ranks then sum their failures and times, so that all of them rank the candidates alike.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.kernels import dispatch, reference
from megatron.kernels.attention import choice
from megatron.kernels.attention.function import self_attention
from megatron.kernels.attention.kernel import AttentionKernel
from megatron.kernels.attention.library import documents_of
from megatron.kernels.check import Verdict, cause_of, checked_cap, without_tf32
from megatron.kernels.function import run_backward
from megatron.kernels.philox import Dropout, random_key
from megatron.kernels.specs import AttentionOptions, Heads

#: The part that is compared. It crosses two edges of the largest tile.
_SAMPLES, _POSITIONS = 2, 320
#: A longer window is checked at this length, so that it hides whole tiles of that part.
_CHECKED_WINDOW = 100
#: Rounding stays below a third of these, and a wrong mask or tile is far above them.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_TIMED_PASSES = 3
#: In clock cycles: about ten milliseconds.
_HEAD_START = 20_000_000
#: What a candidate must gain on the one before it, so that noise seldom changes a choice.
_MARGIN = 1.03


class Problem(NamedTuple):
    """One rank's attention, in one kind of pass that a run makes."""

    device: torch.device
    dtype: torch.dtype
    heads: Heads
    samples: int
    positions: int
    #: Whether every micro-batch has that many samples and positions.
    is_fixed: bool = False
    has_backward: bool = True
    dropout: float = 0.0
    has_documents: bool = False
    has_alibi: bool = False
    window: int | None = None
    soft_cap: float | None = None

    @property
    def variant(self) -> choice.Variant:
        groups, sharing, channels, _ = self.heads
        masks = self.dropout > 0, self.has_documents, self.has_alibi
        repeats = torch.are_deterministic_algorithms_enabled()
        sizes = groups * sharing, groups, channels
        return choice.Variant(
            self.device, self.dtype, *sizes, *masks, repeats, self.window, bool(self.soft_cap)
        )


class _Result(NamedTuple):
    kernel: AttentionKernel
    microseconds: int = 0
    #: What is wrong with the kernel, as the end of a sentence.
    fault: str | None = None


def choose_attention(
    problems: Iterable[Problem], sum_over_ranks: Callable[[Tensor], Tensor]
) -> list[str]:
    """Rank each problem's kernels alike on all ranks, and give a notice of each that was dropped.

    All ranks must call it with the same problems. They meet once, to sum a small CPU tensor.
    """
    distinct: dict[choice.Variant, Problem] = {}
    for problem in sorted(problems, key=lambda each: not each.has_backward):
        distinct.setdefault(problem.variant, problem)
    results = [{each.kernel.name: each for each in _try_all(each)} for each in distinct.values()]
    # Ranks on different cards may have different candidates, so each name has a fixed place.
    table = [[_counts(own.get(name)) for name in choice.NAMES] for own in results]
    totals = sum_over_ranks(torch.tensor(table, dtype=torch.int64)).tolist()

    notices: dict[str, str] = {}
    for variant, own, row in zip(distinct, results, totals, strict=True):
        costs = {}
        for place, (name, (lacks, failures, time)) in enumerate(
            zip(choice.NAMES, row, strict=True)
        ):
            if failures:
                fault = own[name].fault if name in own else None
                notices.setdefault(name, _notice(name, fault or "fails on another rank"))
            elif not lacks:
                costs[name] = time * _MARGIN**place
        choice.rankings[variant] = [
            own[name].kernel for name in sorted(costs, key=costs.__getitem__)
        ]
    choice.dropped.update(notices)
    return list(notices.values())


def _counts(result: _Result | None) -> tuple[int, int, int]:
    """Whether this rank lacks the kernel, whether it failed, and its time."""
    return (1, 0, 0) if result is None else (0, result.fault is not None, result.microseconds)


def _notice(name: str, fault: str) -> str:
    return (
        f"The attention kernel '{name}' {fault}, so a slower one may run instead. Please report "
        "this with the file that `megatron doctor --report FILE` writes."
    )


def _try_all(problem: Problem) -> Iterator[_Result]:
    shape = (problem.samples, problem.positions) if problem.is_fixed else None
    if not (kernels := choice.candidates(problem.variant, shape)):
        return
    case = Case(problem)
    for kernel in kernels:
        is_timed = (fault := case.verdict(kernel).fault) is None and len(kernels) > 1
        yield _Result(kernel, _microseconds(case, kernel) if is_timed else 0, fault)


class Case:
    """Random inputs for a problem, with the reference's results to judge a kernel by."""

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
        self._checked_options = self._options._replace(soft_cap=checked_cap(problem.soft_cap))
        # No kernel compiles the window's length in, so a shorter one still checks the run's binary.
        if problem.window and not (problem.is_fixed and problem.window >= positions):
            window = min(problem.window, _CHECKED_WINDOW)
            self._checked_options = self._checked_options._replace(window=window)
        self._expected = self._reference_results()

    def run(self, kernel: AttentionKernel) -> list[Tensor]:
        """Run the kernel as training would, which is what is timed."""
        return self._results(self._qkv, self._grad, self._options, kernel)

    def verdict(self, kernel: AttentionKernel) -> Verdict:
        """Whether the kernel runs, and how far it is from the reference."""
        dtype, is_exact = self._problem.dtype, torch.get_float32_matmul_precision() == "highest"
        tolerance = _TOLERANCES[dtype if is_exact or dtype != torch.float32 else torch.float16]
        try:
            actual = self._results(self._qkv, self._grad, self._checked_options, kernel)
            error = _error(actual, self._expected, self._problem.heads.channels)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # No one type covers Triton's and the libraries' refusals.
            return Verdict(math.inf, f"cannot run ({cause_of(failure)})")
        fault = f"differs from PyTorch's by {error:.1e}" if error > tolerance else None
        return Verdict(error, fault)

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
        difference = (ours[:_SAMPLES, :_POSITIONS] - theirs).reshape(-1, channels).norm(dim=1)
        size = theirs.reshape(-1, channels).norm(dim=1)
        errors.append((difference / (size + size.mean())).nan_to_num(math.inf).max())
        errors.append((0 * ours.sum(dtype=torch.float32)).nan_to_num(math.inf))
    return torch.stack(errors).max().item()


def _microseconds(case: Case, kernel: AttentionKernel) -> int:
    """The device's time for a pass. It first waits until the host has issued them all."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START)
    start.record()
    for _ in range(_TIMED_PASSES):
        case.run(kernel)
    end.record()
    end.synchronize()
    return round(1000 * start.elapsed_time(end) / _TIMED_PASSES)
