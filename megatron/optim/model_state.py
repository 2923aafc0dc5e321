"""A rank's weights and gradients: which bucket each is in, and when a bucket travels."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.config.optimizer import PrecisionConfig
from megatron.optim.bucket import Bucket, Sharding
from megatron.parallel.group import Group
from megatron.parallel.weight import Shard, Weight
from megatron.parallel.world import World


class _Kind(NamedTuple):
    """What the weights of one bucket have in common."""

    tied_name: str | None
    is_vector: bool
    is_replicated: bool
    #: A replicated weight that saw only this rank's positions.
    has_partial_gradient: bool
    trainable: bool
    lr_factor: float


class ModelState:
    """A layer's matrices are a bucket, and so is each tied weight. Vectors are pooled.

    Fused kernels add to vectors' gradients in the input-gradient pass, long before a zero-bubble
    schedule gets to the matrices. So the pool is never sharded beyond stage 1.
    """

    def __init__(
        self, world: World, zero_stage: int, precision: PrecisionConfig, ties: Mapping[str, Group]
    ) -> None:
        """`ties` has, for each tied weight, the pipeline ranks that hold it."""
        self._world, self._ties = world, ties
        in_fp16 = precision.fp16 and not precision.accumulate_allreduce_grads_in_fp32
        self._grad_dtype = torch.float16 if in_fp16 else torch.float32
        self._stage = zero_stage if world.dp_group.size > 1 else 0
        self.buckets: list[Bucket] = []
        self._of_layer: dict[int, list[Bucket]] = {}
        self._of_tied: dict[str, Bucket] = {}
        self._vectors: dict[_Kind, list[Weight]] = defaultdict(list)
        self._pooled: list[Bucket] = []
        self._unsharded: list[Bucket] = []
        self._is_gathered = False
        self._on_host: list[Tensor] = []
        self._uses_left: Counter[Bucket] = Counter()
        self._last_reduced: Bucket | None = None
        #: Backward is seeded this much higher, and the reduction divides by it. As in Megatron,
        #: more replicas then bring fp16 gradients no closer to underflow.
        self.headroom = world.dp_group.size if precision.fp16 else 1

    def add_layer(self, number: int, weights: Iterable[Weight], sees_own_positions: bool) -> None:
        """Call it as soon as a layer is built, so that stage 3 never holds two whole ones."""
        kinds: dict[_Kind, list[Weight]] = defaultdict(list)
        for weight in weights:
            name, replicated = weight.global_name, weight.placement.is_replicated
            kind = _Kind(
                name if name in self._ties else None,
                weight.is_vector,
                replicated,
                replicated and sees_own_positions,
                weight.requires_grad,
                weight.lr_factor,
            )
            (self._vectors if kind.is_vector and not kind.tied_name else kinds)[kind].append(weight)
        self._of_layer[number] = [self._bucket(kind, alike) for kind, alike in kinds.items()]

    def pool_vectors(self) -> None:
        """Call it after the last layer."""
        self._pooled = [self._bucket(kind, alike) for kind, alike in self._vectors.items()]
        self.buckets.sort(key=lambda bucket: not bucket.of_vectors)  # all layers wait for those

    def unshard(self, layers: Sequence[int], upcoming: Sequence[int] = ()) -> None:
        """Have the weights of `layers` at hand and those of `upcoming` on their way; no others."""
        if self._is_gathered:
            return
        wanted = self._buckets_of([*layers, *upcoming])
        for bucket in self._unsharded:
            if bucket not in wanted:
                bucket.reshard()
        self._unsharded = wanted
        for bucket in wanted:
            bucket.prefetch()
        for bucket in self._pooled + self._buckets_of(layers):
            bucket.finish_param_sync()

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """All weights are at hand throughout, so a replica may make any number of passes."""
        self.unshard(list(self._of_layer))
        self._is_gathered = True
        yield
        self._is_gathered = False
        self.unshard([])

    @property
    def is_resident(self) -> bool:
        """Whether the weights stay where they are from one pass to the next."""
        return self._stage < 3 or self._is_gathered

    def offload(self) -> None:
        """Of a frozen model: from now on its device has the weights only while `onloaded`."""
        self._on_host = [bucket.offload() for bucket in self.buckets]

    @contextlib.contextmanager
    def onloaded(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for bucket, values in zip(self.buckets, self._on_host, strict=False):
                stack.enter_context(bucket.onloaded(values))
            yield

    def begin_gradients(self, micro_batches: int, late: bool) -> None:
        """If `late`, a matrix's gradient takes no memory until backward has reached its layer."""
        self._uses_left = Counter(self._buckets_of(self._of_layer) * micro_batches)
        for bucket in self.buckets:
            bucket.zero_gradients(late and not bucket.of_vectors)

    @contextlib.contextmanager
    def accumulating(self, layers: Sequence[int]) -> Iterator[None]:
        """The block adds one micro-batch to these layers' gradients. What is ready then leaves."""
        buckets = [bucket for bucket in self._buckets_of(layers) if bucket.trainable]
        for bucket in buckets:
            bucket.open_gradients()
        yield
        self._uses_left.subtract(buckets)
        for bucket in dict.fromkeys(buckets):
            if bucket.sharding.stage >= 2:
                # Waiting for the one before keeps whole gradients down to two layers' worth.
                if self._last_reduced is not None:
                    self._last_reduced.finish_reduce()
                self._last_reduced = bucket
                bucket.start_reduce()
            elif self._uses_left[bucket] == 0:
                bucket.start_reduce()

    def finish_gradients(self) -> None:
        """Afterwards each bucket's `owned_grads` is that of the whole global batch."""
        for bucket in self._pooled:
            if bucket.trainable:
                bucket.start_reduce()
        trainable = [bucket for bucket in self.buckets if bucket.trainable]
        # By name, so that ranks which share several tied weights sum them in one order.
        for bucket in sorted(trainable, key=lambda bucket: bucket.weights[0].global_name):
            bucket.finish_reduce()
            for group in bucket.sharding.partners:
                group.all_reduce(bucket.owned_grads)

    def gradient_shards(self) -> Iterator[Shard]:
        """This rank's part of the last step's gradients, before unscaling and clipping."""
        for bucket in self.buckets:
            if bucket.trainable:
                yield from bucket.counted_shards(bucket.owned_grads)

    def finish_param_sync(self) -> None:
        """Wait until no weights are under way."""
        for bucket in self.buckets:
            bucket.finish_param_sync()

    def _buckets_of(self, layers: Iterable[int]) -> list[Bucket]:
        return [bucket for number in layers for bucket in self._of_layer[number]]

    def _bucket(self, kind: _Kind, weights: list[Weight]) -> Bucket:
        if kind.tied_name in self._of_tied:
            return self._of_tied[kind.tied_name]
        tensor = self._world.tp_group
        tie = self._ties[kind.tied_name] if kind.tied_name else Group()
        sharding = Sharding(
            self._world.dp_group,
            min(self._stage, 1) if kind.is_vector else self._stage,
            averages=self.headroom > 1,
            partners=(tensor, tie) if kind.has_partial_gradient else (tie,),
            is_original=tie.rank == 0 and (tensor.rank == 0 or not kind.is_replicated),
        )
        bucket = Bucket(weights, sharding, torch.float32 if kind.is_vector else self._grad_dtype)
        self.buckets.append(bucket)
        if kind.tied_name:
            self._of_tied[kind.tied_name] = bucket
        return bucket
