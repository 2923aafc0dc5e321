"""Makes Triton's interpreter quick enough for the tests. It takes milliseconds for each program."""

import dataclasses
import functools
import importlib

import triton.language as tl
from triton.runtime import interpreter

from megatron.kernels.gpu import column_sums, grouped, launch, norm, philox, qk_norm
from tests.kernels.triton_calls import WIDEST_HELD_ROW


def use_few_programs(monkeypatch):
    """The tests' inputs still take more than one, and cross the edges between them."""
    decoding = importlib.import_module("megatron.kernels.gpu.decode_attention")
    monkeypatch.setattr(decoding, "_PROGRAMS", 9)
    monkeypatch.setattr(column_sums, "_BANDS_TILE", column_sums._BANDS_TILE._replace(columns=512))
    monkeypatch.setattr(grouped, "_BAND", tl.constexpr(2))
    monkeypatch.setattr(grouped, "_ENDS_A_STEP", tl.constexpr(4))
    monkeypatch.setattr(norm, "_WIDEST_HELD_ROW", WIDEST_HELD_ROW)
    monkeypatch.setattr(philox, "_NORMALS_PER_PROGRAM", 2048)
    monkeypatch.setattr(qk_norm, "_BACKWARD_PROGRAMS", 3)


def skip_idle_work(monkeypatch):
    """Neither of these changes a result."""
    # It would redo each integer operation in 64 bits, for an assertion that it then leaves out.
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", options)

    # It would patch `triton.language` anew at each call of a helper. Once a launch is enough.
    patch_once, run = functools.cache(interpreter._patch_lang), launch._Variant.launch

    def run_afresh(*arguments, **named):
        patch_once.cache_clear()
        return run(*arguments, **named)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(launch._Variant, "launch", run_afresh)
