"""Which rank holds which layers and weights, worked out without building any."""

import functools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Self

from megatron.config.errors import UserError
from megatron.config.parallel import ParallelConfig
from megatron.model.build import weight_shapes
from megatron.model.spec import LayerSpec, PipeModel
from megatron.parallel.boxes import Shape
from megatron.pipeline.partition import layer_flops, partition
from megatron.pipeline.schedules import Schedule


@dataclass(frozen=True)
class PipelineLayout:
    model: PipeModel
    schedule: Schedule
    #: The numbers of each stage's layers.
    stages: list[range]
    #: Each layer's weights, by global name.
    layer_shapes: list[dict[str, Shape]]

    @classmethod
    def of(cls, model: PipeModel, config: ParallelConfig, blocks: int) -> Self:
        layout = cls(model, Schedule("1f1b", 1), [range(len(model.layers))], weight_shapes(model))
        layout._check_ties()
        return layout.under(config, blocks)

    def under(self, config: ParallelConfig, blocks: int) -> Self:
        """The same model, cut for another pipeline."""
        ranks, method = config.pipeline_model_parallel_size, config.pp_partition_method
        schedule = Schedule(config.schedule, ranks, config.chunks(blocks))
        stages = partition(self.model.layers, self.layer_shapes, method, schedule.stages)
        return replace(self, schedule=schedule, stages=stages)

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: shape for layer in self.layer_shapes for name, shape in layer.items()}

    @property
    def parameters(self) -> int:
        """Tied weights count once, and the vocabulary's padding not at all."""
        return sum(map(math.prod, self.shapes.values()))

    @property
    def flops_per_token(self) -> int:
        """Of forward and backward, without recomputation."""
        return 3 * sum(map(layer_flops, self.model.layers, self.layer_shapes))

    @functools.cached_property
    def first_users(self) -> dict[str, LayerSpec]:
        """For each weight, the first layer that uses it."""
        backwards = zip(self.model.layers[::-1], self.layer_shapes[::-1], strict=True)
        return {name: layer for layer, shapes in backwards for name in shapes}

    def tied_weights(self) -> dict[str, tuple[int, ...]]:
        """The weights that several layers use, and the pipeline ranks that hold each."""
        uses = Counter(name for layer in self.layer_shapes for name in layer)
        holders = defaultdict(set)
        for stage, layers in enumerate(self.stages):
            for name in (name for n in layers for name in self.layer_shapes[n] if uses[name] > 1):
                holders[name].add(self.schedule.rank_of(stage))
        return {name: tuple(sorted(ranks)) for name, ranks in holders.items()}

    def _check_ties(self) -> None:
        shapes = self.shapes
        for layer, of_layer in zip(self.model.layers, self.layer_shapes, strict=True):
            for name in (name for name, shape in of_layer.items() if shape != shapes[name]):
                raise UserError(
                    f"{name} has the shape {of_layer[name]} in layer {layer.name}, but "
                    f"{shapes[name]} in a later one. Give tied weights one shape."
                )
