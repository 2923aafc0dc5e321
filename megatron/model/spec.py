"""A model as a list of layer descriptions, of which a rank builds only its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from megatron import kernels
from megatron.config.parallel import ComputeConfig
from megatron.model.batch import MicroBatch, unmasked_tokens
from megatron.parallel.group import Group
from megatron.parallel.residual import ResidualStream


@dataclass(frozen=True)
class DropoutSite:
    """One place in the model that drops values, with the same masks on every layout."""

    probability: float
    key: int
    stream: ResidualStream

    def draw(self, batch: MicroBatch, training: bool) -> kernels.Dropout | None:
        if not training or self.probability == 0:
            return None
        first = batch.first_sample_on_device if batch.tokens.is_cuda else batch.first_sample
        if not self.stream.split:
            return kernels.Dropout(self.probability, self.key, first)
        shard = self.stream.shard(batch.tokens.numel())
        return kernels.Dropout(self.probability, self.key, first, shard)


@dataclass(frozen=True)
class LayerContext:
    """What a layer is built with."""

    name: str
    seed: int = 1
    stream: ResidualStream = field(default_factory=ResidualStream)
    device: torch.device = field(default_factory=lambda: torch.device("meta"))
    dtype: torch.dtype = torch.float32
    #: Of what passes from one layer to the next.
    residual_dtype: torch.dtype = torch.float32
    compute: ComputeConfig = field(default_factory=ComputeConfig)

    @property
    def tp_group(self) -> Group:
        return self.stream.group

    def dropout(self, site: str, probability: float) -> DropoutSite:
        key = kernels.random_key(self.seed, f"{self.name}.{site}")
        return DropoutSite(probability, key, self.stream)


@dataclass(frozen=True)
class LayerSpec:
    """A pipe layer, called as `layer(x, batch)`.

    The first layer's x is the tokens. The last returns the micro-batch's summed loss. Between
    layers passes one [sample, position, hidden] tensor.
    """

    #: Prefixes the names of the layer's weights, whichever stage it lands on.
    name: str
    build: Callable[[LayerContext], nn.Module]
    #: What `--pp-partition-method type:REGEX` matches.
    kind: str = "layer"
    #: The global names of weights that other layers use too, by their path in this layer.
    tied: Mapping[str, str] = field(default_factory=dict)
    #: Whether its forward may be run a second time, to save memory.
    recomputable: bool = False
    #: Whether it can take and give one rank's share of the tokens, under --sequence-parallel.
    splits_sequence: bool = False
    #: Of one token's forward pass. None means two for each parameter.
    flops: int | None = None
    #: On the last layer: whether each token's loss stands alone. If so it is run on a few tokens
    #: at a time, which arrive as one sample, and a micro-batch's logits never exist at once.
    tokenwise: bool = False
    #: On the last layer: what the summed loss is divided by, itself summed over the global batch.
    denominator: Callable[[MicroBatch], Tensor] = unmasked_tokens


@dataclass(frozen=True)
class PipeModel:
    layers: tuple[LayerSpec, ...]
    hidden_size: int
