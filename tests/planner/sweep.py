"""The long form of test_memory: `python -m tests.planner.sweep` prints every error."""

import os
import sys
import tempfile

from megatron.planner.memory import eager_memory
from tests.harness import on_ranks
from tests.planner.census import GPT3, REFERENCE, predicted_and_measured, traced_peak, workload
from tests.planner.test_memory import RUN, SETTINGS, assert_close
from tests.training.sweep import OPTIONS, draw, flags_of, model_of, name_of

#: With enough micro-batches for the steady state.
TRACES = {
    "6.7B": f"{REFERENCE} --global-batch-size 64",
    "175B": f"{GPT3} --global-batch-size 160",
    "175B recomputed, zb-v, ZeRO-3": f"""
        {GPT3} --global-batch-size 256 --checkpoint-activations --pipeline-schedule zb-v
        --zero-stage 3
    """,
}


def comparisons(count):
    for setting in draw(count, most_ranks=8, options=OPTIONS):
        flags = model_of(setting), flags_of(setting)
        larger = "--num-layers 8 --global-batch-size 24"
        yield name_of(setting), on_ranks(predicted_and_measured, RUN, larger, *flags)
    for name, flags in SETTINGS.items():
        yield name, on_ranks(predicted_and_measured, RUN, flags)
    for name, flags in TRACES.items():
        work = workload(flags)
        ends = 0, work.topology.pp - 1
        yield name, [(eager_memory(work)[rank], traced_peak(work, rank)) for rank in ends]


def main(count=60):
    pairs = []
    for name, of_ranks in comparisons(count):
        errors = dict.fromkeys(f"{each.peak / peak - 1:+.1%}" for each, peak in of_ranks)
        print(name, *errors, flush=True)
        pairs += of_ranks
    for predicted, measured in pairs:
        assert_close(predicted, measured)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        main(*map(int, sys.argv[1:]))
