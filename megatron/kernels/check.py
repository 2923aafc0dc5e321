"""Checks a device's kernels against the reference, on calls that were recorded from real code.

A Triton kernel is compiled for its arguments' sizes, strides and alignment, so a test on made-up
inputs might check another binary than the run gets. Instead, a small piece of the real model runs
while its kernel calls are recorded. The reference answers those, so a broken kernel harms nothing.

Each call is then repeated with the device's backend and with the reference, on copies of its
arguments that keep their strides, alignment and overlaps. The results are compared element by
element, and so are the arguments, since a kernel may write to them.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron.kernels import dispatch, reference
from megatron.kernels.gradients import deferred_sums
from megatron.kernels.reference.fp8 import CAST_RESULTS
from megatron.kernels.specs import Cast

#: The names of all kernels, in the same order on every rank.
KERNELS = tuple(reference.__all__)

#: Rounding to 16 bits may go the other way. In 32 bits, sums are taken in another order.
_ULPS_ALLOWED, _LEAST_TOLERANCE = 3, 1e-3
#: Under --tf32, tensor cores cut each factor to 11 bits.
_TF32_TOLERANCE = 1e-2
#: Tensor cores sum FP8 products in about 14 bits. A wrong scale or stride is off by far more.
_FP8_PRODUCT_TOLERANCE = 0.1
_ROWS_KEPT, _EXPERTS_KEPT = 64, 4
#: For each of the experts' products, the places of the arguments that stack the experts.
_STACKED = {
    "grouped_project": (1, 2),
    "grouped_matmul": (1,),
    "add_grouped_weight_gradient": (0,),
}
_LONGEST_CAUSE = 300


class Call(NamedTuple):
    """A kernel's name and its arguments."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copied(self) -> "Call":
        return copy.deepcopy(tree_map_only(Tensor, Tensor.detach, self))

    def run(self, backend: Any) -> Any:
        return getattr(backend, self.name)(*self.args, **self.kwargs)


class Verdict(NamedTuple):
    """How a kernel fared in its worst call."""

    #: The error of the worst element, relative to its own size plus the mean size in its tensor.
    error: float
    #: What is wrong with the kernel, as the end of a sentence. None if it passed.
    fault: str | None


@contextlib.contextmanager
def recording(device: torch.device) -> Iterator[list[Call]]:
    """Collects the calls that the block makes to this device's kernels."""
    recorder = _Recorder()
    with dispatch.substituted(device, recorder):
        yield recorder.calls


class _Recorder:
    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def record(*args: Any, **kwargs: Any) -> Any:
            if "soft_cap" in kwargs:
                kwargs["soft_cap"] = checked_cap(kwargs["soft_cap"])
            call = Call(name, args, kwargs)
            self.calls.append(_with_few_experts(call).copied())
            return call.run(reference)

        return record

    def add_rows(self, total: Tensor, ids: Tensor, grad: Tensor) -> None:
        """Record a few rows for the whole table, whose copies might not fit in memory."""
        rows = total[:_ROWS_KEPT].clone()
        few = (ids % len(rows) - len(rows) // 4).relu()  # As in text, one id is very common.
        self.calls.append(Call("add_rows", (rows, few, grad), {}).copied())
        reference.add_rows(total, ids, grad)

    def fill_normal(self, out: Tensor, key: int, std: float, *place: int) -> None:
        """Record a few rows for the whole weight, over which the reference would take seconds."""
        rows = torch.zeros_like(out[:_ROWS_KEPT])
        self.calls.append(Call("fill_normal", (rows, key, std, *place), {}))
        out.normal_(0, std, generator=torch.Generator(out.device).manual_seed(key))


def _with_few_experts(call: Call) -> Call:
    """The last expert that is kept gets the others' rows. Copies of all might not fit in memory.

    No kernel compiles the number of experts in, so this still checks the run's binary.
    """
    if call.name not in _STACKED:
        return call
    *args, ends = call.args
    for place in _STACKED[call.name]:
        if args[place] is not None:
            args[place] = args[place][:_EXPERTS_KEPT].clone()
    return call._replace(args=(*args, torch.cat([ends[:-1][: _EXPERTS_KEPT - 1], ends[-1:]])))


def checked_cap(soft_cap: float | None) -> float | None:
    """The soft cap for a check, whose values are of the order of 1 and would not feel a real one.

    No kernel compiles the cap's value in, so this still checks the run's binary.
    """
    return 1.0 if soft_cap else None


def compare(calls: Iterable[Call], device: torch.device) -> dict[str, Verdict]:
    """The verdict on each kernel that is called. It waits for the device once."""
    verdicts: dict[str, Verdict] = {}
    measured: list[tuple[str, float, Tensor]] = []
    for call in calls:
        if call.name in verdicts:
            continue
        try:
            measured += [(call.name, *each) for each in _errors(call, dispatch.backend_of(device))]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton has no one type for what stops a build or a launch.
            verdicts[call.name] = Verdict(math.inf, f"cannot run ({cause_of(error)})")
    errors = torch.stack([error for _, _, error in measured]).tolist() if measured else []
    for (name, tolerance, _), found in zip(measured, errors, strict=True):
        fault = f"differs from PyTorch's by {found:.1e}" if found > tolerance else None
        verdicts[name] = worse(Verdict(found, fault), verdicts.get(name, Verdict(0.0, None)))
    return verdicts


def worse(a: Verdict, b: Verdict) -> Verdict:
    """The verdict with a fault, or else the one with the larger error."""
    return max(a, b, key=lambda each: (each.fault is not None, each.error))


def relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    """The largest error of an element, as a float32 scalar. A NaN or a stray infinity gives inf."""
    # Values below this have fewer digits.
    floor = torch.finfo(expected.dtype).smallest_normal if expected.is_floating_point() else 1
    actual, expected = actual.float(), expected.float()
    size = expected.abs().nan_to_num(nan=0, posinf=0)
    error = (actual - expected).abs() / (size + (size.mean() + floor))
    error = error.masked_fill((actual == expected) | expected.isnan(), 0)
    return error.nan_to_num(nan=math.inf, posinf=math.inf).max()


@torch.no_grad()
def _errors(call: Call, backend: Any) -> Iterator[tuple[float, Tensor]]:
    """The tolerance and the error of each result, and of each argument afterwards."""
    call.copied().run(backend)  # A first launch builds, and later ones take a shorter path.
    ours, theirs = call.copied(), call.copied()
    with deferred_sums:  # As in a block, one launch then finishes several sums.
        given = ours.run(backend)
    with without_tf32():
        wanted = theirs.run(reference)
    if call.name.endswith("_and_cast"):  # A result that is an ulp off may have another cast.
        place = CAST_RESULTS[call.name.removesuffix("_and_cast")]
        wanted = *wanted[:-1], reference.cast_rows(given[place], call.args[0])
    results = _values_in(given)
    pairs = list(zip(results, _values_in(wanted), strict=True))
    for actual, expected in zip(_values_in(ours), _values_in(theirs), strict=True):
        # A kernel may overwrite an argument with its result, where the reference makes a new one.
        if all(actual.data_ptr() != result.data_ptr() for result in results):
            pairs.append((actual, expected))
    coarsest = max(_spacing(expected) for _, expected in pairs)
    if call.name in _STACKED and torch.get_float32_matmul_precision() != "highest":
        coarsest = max(coarsest, _TF32_TOLERANCE)
    if call.name == "scaled_matmul":
        coarsest = _FP8_PRODUCT_TOLERANCE
    for actual, expected in pairs:
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise TypeError(f"it gives {_form(actual)} for {_form(expected)}")
        if expected.numel():
            # A float32 sum may be of values that were rounded to 16 bits.
            tolerance = max(_LEAST_TOLERANCE, coarsest, _ULPS_ALLOWED * _spacing(expected))
            yield tolerance * expected.is_floating_point(), relative_error(actual, expected)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Multiply in full float32. Under --tf32 the reference would be less exact than a kernel."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


def _spacing(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0


def tensors_in(nested: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _values_in(nested: object) -> list[Tensor]:
    """Like `tensors_in`, with each FP8 cast as the values that it stands for."""
    leaves = tree_leaves(nested, is_leaf=lambda each: isinstance(each, Cast))
    return tensors_in([leaf.widened() if isinstance(leaf, Cast) else leaf for leaf in leaves])


def _form(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def cause_of(error: Exception) -> str:
    """The error in one line. A long one keeps its end, where a compiler says what is wrong."""
    words = " ".join(str(error).split())
    shown = words if len(words) <= _LONGEST_CAUSE else f"...{words[-_LONGEST_CAUSE:]}"
    return f"{type(error).__name__}: {shown}"
