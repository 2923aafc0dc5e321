"""The attention problems of a job, whose kernels are chosen before its models are built."""

from collections.abc import Iterator

import torch

from megatron.config.notices import log
from megatron.engine.dry_run import DTYPES
from megatron.kernels.attention.trial import Problem, choose_attention
from megatron.model.attention import attention_heads
from megatron.parallel.world import World
from megatron.training.job import Job

#: Rows of varying length are seldom as long as they may be, so they are tried at this size.
_TYPICAL_ROWS, _TYPICAL_LENGTH = 4, 2048


def choose_attention_kernels(job: Job, world: World) -> None:
    """Every rank of `world` must call it."""
    if job.config.compute.attention_backend != "auto":
        return
    world.heartbeat.enter("choosing the attention kernels")
    jobs = job, *job.recipe.companions(job)
    problems = [problem for each in jobs for problem in problems_of(each, world.device)]
    notices = choose_attention(problems, world.control.all_reduce)
    for notice in notices if world.is_last else ():
        log.warning(notice)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(world.device)


def problems_of(job: Job, device: torch.device) -> Iterator[Problem]:
    config, model, is_fixed = job.config, job.config.model, job.recipe.has_fixed_shape
    shape = config.batch.micro_batch_size, config.batch.seq_length
    if not is_fixed:
        shape = min(shape[0], _TYPICAL_ROWS), min(shape[1], _TYPICAL_LENGTH)
    heads, dtype = attention_heads(model, job.topology.tp), DTYPES[config.precision.name]
    for has_documents in job.recipe.document_masks(config):
        problem = Problem(device, dtype, heads, *shape, is_fixed)._replace(
            has_documents=has_documents, has_alibi=model.positions == "alibi"
        )
        yield problem._replace(has_backward=False)
        if not config.run.eval_only:
            yield problem._replace(dropout=model.attention_dropout)
