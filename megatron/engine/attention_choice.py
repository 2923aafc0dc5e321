"""The attention problems of a job, whose kernels are chosen before its models are built."""

from collections.abc import Iterator, Sequence

import torch

from megatron.config.divisors import round_up
from megatron.config.notices import log
from megatron.engine.spec import EngineSpec
from megatron.kernels.attention.problem import Problem
from megatron.kernels.attention.trial import choose_attention
from megatron.model.context import LayerContext
from megatron.model.core_attention import CoreAttention
from megatron.model.sketch import sketch
from megatron.parallel.world import World

#: Rows of varying length are seldom as long as they may be, so they are tried at this size.
_TYPICAL_ROWS, _TYPICAL_LENGTH = 4, 2048


def choose_attention_kernels(specs: Sequence[EngineSpec], world: World) -> None:
    """Ranks the kernels for all these models. Every rank of `world` must call it."""
    if specs[0].config.compute.attention_backend != "auto":
        return
    world.heartbeat.enter("choosing the attention kernels")
    problems = [problem for spec in specs for problem in problems_of(spec, world)]
    notices = choose_attention(problems, world.control.all_reduce)
    for notice in notices if world.is_last else ():
        log.warning(notice)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(world.device)


def attention_modules(spec: EngineSpec, world: World) -> Iterator[CoreAttention]:
    """The attention of each kind of layer in the whole model, on the meta device."""
    context = LayerContext.of(spec.config, world.layer_groups)
    for layer in spec.layout.distinct_layers().values():
        yield from (m for m in sketch(layer, context).modules() if isinstance(m, CoreAttention))


def problems_of(spec: EngineSpec, world: World) -> Iterator[Problem]:
    config = spec.config
    shape = config.batch.micro_batch_size, config.batch.seq_length
    if not config.has_fixed_shape:
        multiple = config.parallel.length_multiple
        shape = min(shape[0], _TYPICAL_ROWS), round_up(min(shape[1], _TYPICAL_LENGTH), multiple)
    for module in attention_modules(spec, world):
        for has_documents in config.document_masks:
            problem = module.problem(world.device, *shape)._replace(
                is_fixed=config.has_fixed_shape, has_documents=has_documents
            )
            yield problem._replace(has_backward=False, dropout=0)
            if config.trains:
                yield problem
