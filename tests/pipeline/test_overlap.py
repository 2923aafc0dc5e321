"""For each overlap, matrix products run between a message's start and its wait."""

from collections import defaultdict

import pytest

from megatron.parallel import linear
from megatron.parallel.group import Group
from megatron.training.loop import Trainer
from tests.harness import layout, on_ranks

MESSAGES = "all_reduce", "reduce_scatter", "all_gather", "send", "receive"
LONG = "--seq-length 256 --max-position-embeddings 256 --micro-batch-size 8"
PRODUCTS = "project", "matmul", "add_weight_gradient"


def spy(job, world):
    """By group and kind of message: for each one, the products that it overlapped."""
    products, overlapped, in_flight = [], defaultdict(list), defaultdict(list)

    def watch_product(name, function):
        return lambda *args: (products.append(name), function(*args))[1]

    def watch_message(kind, start):
        def watched(group, *args):
            wait, message = start(group, *args), [kind, len(products)]
            axis = next((a for a in ("pp", "dp", "tp") if world.group(a) is group), None)
            queue = in_flight[axis]
            queue.append(message)

            def watched_wait():
                # As under NCCL, waiting for one message waits for all before it in its group.
                while any(each is message for each in queue):
                    earlier_kind, before = queue.pop(0)
                    overlapped[axis, earlier_kind].append(set(products[before:]))
                wait()

            return watched_wait

        return watched

    for name in PRODUCTS:
        setattr(linear, name, watch_product(name, getattr(linear, name)))
    for kind in MESSAGES:
        setattr(Group, f"start_{kind}", watch_message(kind, getattr(Group, f"start_{kind}")))
    Trainer(job, world).run()
    return dict(overlapped)


# The rig has 4 blocks. In 2 steps, a rank runs 8 micro-batches, or 4 under DP.
@pytest.mark.parametrize(
    ("flags", "axis", "at_least"),
    [
        (layout(tp=2), "tp", {("all_reduce", "add_weight_gradient"): 8 * 9}),
        (
            f"{layout(tp=2)} --sequence-parallel",
            "tp",
            {("reduce_scatter", "add_weight_gradient"): 8 * 8, ("all_gather", "matmul"): 8 * 8},
        ),
        # Of a long micro-batch's two chunks, one travels during the other's product.
        (f"{layout(tp=2)} {LONG}", "tp", {("all_reduce", "project"): 2 * 8}),
        (
            f"{layout(tp=2)} --sequence-parallel {LONG}",
            "tp",
            {("reduce_scatter", "project"): 2 * 8, ("all_gather", "project"): 2 * 8},
        ),
        (f"{layout(dp=2)} --zero-stage 0", "dp", {("all_reduce", "matmul"): 2 * 3}),
        (
            f"{layout(dp=2)} --zero-stage 1",
            "dp",
            {("reduce_scatter", "matmul"): 2 * 3, ("all_gather", "project"): 3},
        ),
        (f"{layout(dp=2)} --zero-stage 2", "dp", {("reduce_scatter", "matmul"): 4 * 4}),
        (
            f"{layout(dp=2)} --zero-stage 3",
            "dp",
            {("all_gather", "project"): 4 * 4, ("all_gather", "matmul"): 4 * 4},
        ),
        (layout(pp=2), "pp", {("send", "project"): 6, ("receive", "matmul"): 2}),
        (
            f"{layout(pp=2)} --pipeline-schedule zb-v",
            "pp",
            {("send", "add_weight_gradient"): 8, ("receive", "add_weight_gradient"): 4},
        ),
    ],
    ids=[
        "tp",
        "sequence",
        "chunks",
        "split chunks",
        "zero0",
        "zero1",
        "zero2",
        "zero3",
        "1f1b",
        "zb-v",
    ],
)
def test_messages_travel_during_compute(flags, axis, at_least):
    overlapped = on_ranks(spy, "--train-iters 2 --distributed-backend gloo", flags)[-1]
    for (kind, product), count in at_least.items():
        assert sum(product in products for products in overlapped[axis, kind]) >= count, kind
