"""Cuts the list of layers into stages."""

import bisect
import itertools
import math
import re
from collections.abc import Sequence

from megatron.config.errors import UserError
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


def balance(costs: Sequence[int], stages: int) -> list[range]:
    """Fill stages in order under the smallest cap that works, leaving work for each later one."""
    caps = range(max(costs), sum(costs) + 1)
    cap = caps[bisect.bisect_left(caps, True, key=lambda c: len(_fill(costs, c, 0)) <= stages)]
    starts = _fill(costs, cap, stages)
    return list(itertools.starmap(range, itertools.pairwise([*starts, len(costs)])))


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
