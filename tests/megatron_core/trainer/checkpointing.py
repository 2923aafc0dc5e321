"""Saves what Megatron-LM's `save_checkpoint` saves, under the same names."""

import argparse
import random

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.serialization import get_default_save_sharded_strategy
from megatron.core.dist_checkpointing.strategies.fully_parallel import (
    FullyParallelSaveStrategyWrapper,
)

#: The first two are values of `--ckpt-format`. The others are `torch_dist` with the distributed
#: optimizer's state in that form. Version 0.16 cannot write `fully_sharded_model_space`, which was
#: the default up to 0.13.
FORMATS = (
    "torch",
    "torch_dist",
    "dp_reshardable",
    "fully_reshardable",
    "fully_sharded_model_space",
    "dp_zero_gather_scatter",
)


def save(trainer, iteration, root, form):
    """Before the first step, the optimizer has no state to save."""
    folder = root / f"iter_{iteration:07d}"
    folder.mkdir(parents=True, exist_ok=True)
    args = argparse.Namespace(**vars(trainer.args))
    args.save, args.rank, args.no_save_optim = str(root), dist.get_rank(), iteration == 0
    args.use_dist_ckpt = form != "torch"
    args.ckpt_format = "torch_dist" if args.use_dist_ckpt else "torch"
    args.ckpt_fully_parallel_save = form != "dp_zero_gather_scatter"
    args.dist_ckpt_optim_fully_reshardable = form == "fully_reshardable"
    state = {
        "args": args,
        "checkpoint_version": 3.0,
        "iteration": iteration,
        "num_floating_point_operations_so_far": 0,
    }
    if not args.no_save_optim:
        state["opt_param_scheduler"] = trainer.scheduler.state_dict()
    if args.use_dist_ckpt:
        _save_sharded(trainer, state, folder, form)
    else:
        _save_by_rank(trainer, state, folder)
    dist.barrier()
    if args.rank == 0:
        (root / "latest_checkpointed_iteration.txt").write_text(str(iteration))


def _save_sharded(trainer, state, folder, form):
    args, metadata = state["args"], {"singleton_local_shards": False}
    metadata["chained_optim_avoid_prefix"] = True
    if args.use_distributed_optimizer:
        metadata["distrib_optim_sharding_type"] = form
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    options = {"metadata": metadata | {"dp_cp_group": replicas}}
    state |= {key: model.sharded_state_dict(**options) for key, model in _keyed(trainer.models)}
    if not args.no_save_optim:
        state["optimizer"] = trainer.optimizer.sharded_state_dict(state, **options)
    sizes = args.pipeline_model_parallel_size, args.tensor_model_parallel_size
    state["rng_state"] = ShardedObject(
        "rng_state", _rng_state(), sizes, _stage_and_tp_rank(), replica_id=replicas.rank()
    )
    strategy = get_default_save_sharded_strategy()
    if args.ckpt_fully_parallel_save:
        strategy = FullyParallelSaveStrategyWrapper(strategy, replicas)
    dist_checkpointing.save(state, str(folder), strategy, content_metadata=metadata)


def _save_by_rank(trainer, state, folder):
    args, (stage, tp_rank) = state["args"], _stage_and_tp_rank()
    folder /= f"mp_rank_{tp_rank:02d}" + f"_{stage:03d}" * (args.pipeline_model_parallel_size > 1)
    if args.expert_model_parallel_size > 1:
        folder = folder.with_name(
            f"{folder.name}_{parallel_state.get_expert_model_parallel_rank():03d}"
        )
    folder.mkdir(exist_ok=True)
    state |= {key: model.state_dict_for_save_checkpoint() for key, model in _keyed(trainer.models)}
    state["rng_state"] = _rng_state()
    if not args.no_save_optim:
        state["optimizer"] = trainer.optimizer.state_dict()
        if args.use_distributed_optimizer:
            trainer.optimizer.save_parameter_state(str(folder / "distrib_optim.pt"))
    if parallel_state.get_expert_data_parallel_rank() == 0:
        torch.save(state, folder / "model_optim_rng.pt")


def _keyed(models):
    return [(f"model{'' if each.vp_stage is None else each.vp_stage}", each) for each in models]


def _stage_and_tp_rank():
    return (
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel_state.get_tensor_model_parallel_rank(),
    )


def _rng_state():
    state = {
        "random_rng_state": random.getstate(),
        "np_rng_state": np.random.get_state(),
        "torch_rng_state": torch.get_rng_state(),
        "cuda_rng_state": torch.cuda.get_rng_state(),
        "rng_tracker_states": tensor_parallel.get_cuda_rng_tracker().get_states(),
    }
    return [state]
