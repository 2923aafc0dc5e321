"""Measures the peak of a rank's tensors, in a real run or in a trace of a job of any size."""

import contextlib
import math
import shlex
import weakref
from dataclasses import replace
from functools import partialmethod
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from megatron.config.flags.command_line import read_plan_request
from megatron.engine.engine import Engine
from megatron.engine.spec import EngineSpec
from megatron.kernels import rotary
from megatron.model.batch import MicroBatch
from megatron.model.gpt import gpt
from megatron.model.router import Router
from megatron.parallel import linear
from megatron.parallel.transport import Gloo
from megatron.parallel.world import World
from megatron.pipeline.layout import PipelineLayout
from megatron.planner.cluster import Cluster
from megatron.planner.memory import estimate_memory
from megatron.planner.workload import Workload
from megatron.training.loop import Trainer

FROM_NUMPY = torch.ops.aten.lift_fresh.default
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
REFERENCE = """
    --tensor-model-parallel-size 1 --pipeline-model-parallel-size 2 --num-layers 32
    --hidden-size 4096 --num-attention-heads 32 --seq-length 2048 --max-position-embeddings 2048
    --micro-batch-size 2 --global-batch-size 2048 --train-samples 69_335_938 --loss-scale 12 --fp16
    --seed 42 --checkpoint-activations --train-tokens 142_000_000_000 --optimizer adam
    --adam-beta1 0.9 --adam-beta2 0.95 --adam-eps 1e-8 --lr 1.2e-4 --min-lr 1.2e-5
    --lr-decay-style cosine --lr-decay-samples 126_953_125 --lr-warmup-samples 183_105
    --clip-grad 1.0 --weight-decay 1e-1 --zero-stage 1 --vocab-size 50257 --world-size 16
"""
GPT3 = """
    --tensor-model-parallel-size 8 --pipeline-model-parallel-size 8 --sequence-parallel
    --num-layers 96 --hidden-size 12288 --num-attention-heads 96 --seq-length 2048
    --max-position-embeddings 2048 --micro-batch-size 1 --global-batch-size 1536 --bf16
    --train-samples 146_484_375 --lr 6e-5 --vocab-size 50257 --world-size 1024
"""


class Census(TorchDispatchMode):
    """Counts each storage from the operation that makes it until it dies, through any resizing."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or every rank would spend two seconds importing it

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        # Backward runs below autograd, where `contiguous` and `reshape` pass for views even if
        # they copy. Their parts tell.
        if function.is_view and function.has_kernel_for_dispatch_key(COMPOSITE):
            with self:
                return function._op_dk(COMPOSITE, *args, **(kwargs or {}))
        result = function(*args, **(kwargs or {}))
        # The others return an argument, which a trace would wrap in a second, fake storage.
        is_old = function.is_view or function._schema.is_mutable or function.namespace == "c10d"
        if not is_old or function is FROM_NUMPY:
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and tensor.device == self.device:
                    self._count(tensor.untyped_storage())
        return result

    @contextlib.contextmanager
    def of(self, device):
        self.device, resize = device, torch.UntypedStorage.resize_

        def counted_resize(storage, size):
            resize(storage, size)
            self._count(storage)

        with (
            mock.patch.object(torch.UntypedStorage, "resize_", counted_resize),
            mock.patch.object(Gloo, "_start", partialmethod(_on_copies, Gloo._start)),
            self,
        ):
            yield self

    def _count(self, storage):
        key = id(storage)
        if key not in self.sizes:
            weakref.finalize(storage, self._forget, key)
        self.now += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key], self.peak = storage.nbytes(), max(self.peak, self.now)

    def _forget(self, key):
        self.now -= self.sizes.pop(key)


def predicted_and_measured(job, world):
    """For `harness.on_ranks`. The peak is from building the model to the end of the run."""
    work = job.workload()
    work = replace(work, config=replace(work.config, busiest_rank_load=1))
    with Census().of(world.device) as census, mock.patch.object(Router, "choose", _in_turn):
        Trainer(job, world).run()
    return estimate_memory(work)[world.pp_group.rank], census.peak


def _on_copies(gloo, start, post, *tensors, writes=True):
    """Keeps a message's tensors as long as its wait. Gloo's thread lets go a random time later."""
    tensors = [each.data for each in tensors]
    with _disable_current_modes():
        copies = [each.clone() for each in tensors]
    arrived = start(gloo, post, *copies, writes=writes)

    def wait():
        arrived()
        if writes:
            tensors[0].copy_(copies[0])

    return wait


def _in_turn(router, scores, batch):
    """An even routing."""
    shape = *scores.shape[:2], router._config.moe_router_topk
    return torch.arange(math.prod(shape)).view(shape) % scores.shape[2]


def workload(*flags, customize=lambda model: model):
    request, plan = read_plan_request(shlex.split(" ".join(flags)))
    config = request.config
    model = customize(gpt(config.model, config.tokenizer.vocab_size))
    layout = PipelineLayout.of(model, config.engine)
    return Workload(config.engine, request.topology, layout, Cluster.described(plan))


def traced_peak(work, pipe_rank):
    """One step of one rank, on fake tensors, with the fake process group for its peers."""
    config, device = work.config, torch.device("meta")
    with _fake_world(work.topology, pipe_rank, device) as world, _allocating_as_a_gpu():
        census = Census()
        with census.of(device):  # a Weight cannot be made of a fake tensor
            engine = Engine(EngineSpec(config, work.layout, vocab_size=0), world)
        with FakeTensorMode(allow_non_fake_inputs=True), census.of(device):
            shape = config.batch.micro_batch_size, config.batch.seq_length
            batches = [_micro_batch(shape, device) for _ in range(work.micro_batches)]
            engine.update(engine.compute_gradients(batches), lr=1e-3)
        assert engine.optimizer.updates == 1
    return census.peak


def _micro_batch(shape, device):
    tokens, labels = (torch.zeros(shape, dtype=torch.int64, device=device) for _ in range(2))
    positions = torch.arange(shape[1], device=device).expand(shape)
    return MicroBatch(tokens, labels, torch.ones(shape, device=device), positions, None, 0)


@contextlib.contextmanager
def _fake_world(topology, pipe_rank, device):
    rank, new_group = topology.rank(pipe_rank), dist.new_group
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=topology.size)
    try:
        with mock.patch.object(dist, "new_group", lambda ranks, *_, **__: new_group(ranks)):
            yield World(topology, device)
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def _allocating_as_a_gpu():
    """Fake CUDA tensors do not work. The C++ bodies allocate what the Triton ones do."""
    with (
        # cuBLAS adds 16-bit products to a float32 sum without a copy.
        mock.patch.object(linear, "add_weight_gradient", lambda total, grad, x: None),
        mock.patch.object(rotary, "_tables", rotary._tables.__wrapped__),
        mock.patch.object(FakeTensor, "tolist", lambda sums: [1.0, 1.0]),
    ):
        yield
