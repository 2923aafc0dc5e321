"""Cuts the list of layers into stages."""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from megatron.config.errors import UserError

if TYPE_CHECKING:  # `megatron schedule` does without torch.
    from megatron.model.sketch import Declaration
    from megatron.model.spec import LayerSpec


def partition(
    layers: Sequence[LayerSpec], declared: Sequence[Declaration], method: str, stages: int
) -> list[range]:
    if stages == 1:
        return [range(len(layers))]
    costs = [_cost(layer, its, method) for layer, its in zip(layers, declared, strict=True)]
    if (counted := sum(map(bool, costs))) < stages:
        fewer = "Use fewer stages or more layers" if counted else "Use another method"
        raise UserError(
            f"the pipeline has {stages} stages (--pipeline-model-parallel-size x chunks a rank), "
            f"but --pp-partition-method {method} finds {counted} layers to fill them. {fewer}"
            + (", or --pp-partition-method uniform." if stages <= len(layers) else ".")
        )
    return balance(costs, stages)


def cut_at_blocks(layers: Sequence[LayerSpec], stage_blocks: Sequence[range]) -> list[range]:
    """Stages with exactly these blocks. Any other layer stays with the block before it."""
    places = [index for index, layer in enumerate(layers) if layer.layer_number]
    if len(places) == stage_blocks[-1].stop:
        # A last stage without blocks has the layers that follow them all.
        places.append(places[-1] + 1)
        stages = _ranges([0, *(places[blocks.start] for blocks in stage_blocks[1:])], len(layers))
        if all(stages):
            return stages
    raise UserError(
        "uneven first and last stages need GPT's embedding, head and --num-layers blocks, but "
        "your own model lacks some. Use --pp-partition-method in place of those flags."
    )


def balance(costs: Sequence[int], stages: int) -> list[range]:
    """Fill stages in order under the smallest cap that works, leaving work for each later one."""
    caps = range(max(costs), sum(costs) + 1)
    cap = caps[bisect.bisect_left(caps, True, key=lambda c: len(_fill(costs, c, 0)) <= stages)]
    return _ranges(_fill(costs, cap, stages), len(costs))


def _ranges(starts: Sequence[int], end: int) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([*starts, end])))


def _fill(costs: Sequence[int], cap: int, at_least: int) -> list[int]:
    """Where each stage starts. A layer that costs nothing never starts one."""
    starts, load, costly_left = [0], 0, sum(map(bool, costs))
    for number, cost in enumerate(costs):
        if cost and load and (load + cost > cap or costly_left <= at_least - len(starts)):
            starts.append(number)
            load = 0
        load += cost
        costly_left -= bool(cost)
    return starts


def _cost(layer: LayerSpec, declared: Declaration, method: str) -> int:
    match method.lower():
        case "uniform":
            return 1
        case "parameters":
            return sum(map(math.prod, declared.shapes.values()))
        case "flops":
            return declared.flops
        case _:
            return int(bool(re.search(method.partition(":")[2], layer.kind, re.IGNORECASE)))
