"""One rank's model, optimizer and step, put together as Megatron-LM does it."""

import dataclasses
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.moe_utils import track_moe_metrics
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

_YARN = """rotary_scaling_factor yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow
    mscale mscale_all_dim"""


class Trainer:
    """It needs the default process group. `spec` says what a block is made of.

    `dense_spec` is for the blocks that --moe-layer-freq leaves without experts.
    """

    def __init__(self, args, spec, dense_spec=None):
        parallel_state.initialize_model_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            args.virtual_pipeline_model_parallel_size,
            expert_model_parallel_size=args.expert_model_parallel_size,
            expert_tensor_parallel_size=args.expert_tensor_parallel_size,
        )
        torch.manual_seed(args.seed + 100 * parallel_state.get_pipeline_model_parallel_rank())
        if not args.use_cpu_initialization:
            has_graphs = args.cuda_graph_impl != "none"
            model_parallel_cuda_manual_seed(args.seed, use_cudagraphable_rng=has_graphs)
        self.args, self.config = args, _transformer_config(args)
        chunks = args.virtual_pipeline_model_parallel_size
        self.models = [
            self._model(self._blocks(spec, dense_spec, stage), stage)
            for stage in (range(chunks) if chunks else [None])
        ]
        self.chunks = [self._replicated(each) for each in self.models]
        self.optimizer = get_megatron_optimizer(_from_args(OptimizerConfig, args), self.chunks)
        self.scheduler = _scheduler(args, self.optimizer)
        self.forward_backward = get_forward_backward_func()
        self.config.grad_scale_func = self.optimizer.scale_loss
        self.config.finalize_model_grads_func = finalize_model_grads
        if args.overlap_grad_reduce:
            self.config.no_sync_func = _one_or_all([each.no_sync for each in self.chunks])

    def step(self, batches):
        """Take a step, with an iterator for each chunk. Only the last stage knows the loss."""
        args = self.args
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        replica_batch = args.global_batch_size // args.data_parallel_size
        reports = self.forward_backward(
            forward_step_func=_forward,
            data_iterator=_one_or_all(batches),
            model=self.chunks,
            num_microbatches=replica_batch // args.micro_batch_size,
            seq_length=args.seq_length,
            micro_batch_size=args.micro_batch_size,
            forward_only=False,
        )
        is_updated, grad_norm, _ = self.optimizer.step()
        if is_updated:
            self.scheduler.step(args.global_batch_size)
        args.consumed_train_samples += args.global_batch_size
        if not reports:
            return None, grad_norm
        totals = sum(report["lm loss"] for report in reports)
        dist.all_reduce(totals, group=parallel_state.get_data_parallel_group())
        return (totals[0] / totals[1]).item(), grad_norm

    def balancing_losses(self):
        """Those of the last step, as Megatron-LM logs them. Every rank must ask."""
        args, losses = self.args, {}
        if args.num_experts:
            share = args.micro_batch_size * args.data_parallel_size / args.global_batch_size
            layers = {"num_layers": args.num_layers, "moe_layer_freq": args.moe_layer_freq}
            kinds = args.moe_router_load_balancing_type, args.moe_aux_loss_coeff
            pairs = zip(*kinds, strict=True) if isinstance(kinds[0], list) else [kinds]
            names = [kind.replace("aux", "load_balancing") for kind, factor in pairs if factor]
            names += ["z_loss"] * bool(args.moe_z_loss_coeff)
            tracked = {"force_initialize": True, "track_names": names}
            track_moe_metrics(share, 0, None, total_loss_dict=losses, **layers, **tracked)
        return losses

    def _blocks(self, spec, dense_spec, stage):
        if self.args.moe_layer_freq == 1:
            return spec
        first = get_transformer_layer_offset(self.config, stage)
        marks = self.args.moe_layer_freq[first:][: get_num_layers_to_build(self.config, stage)]
        specs = [spec if mark else dense_spec for mark in marks]
        return TransformerBlockSubmodules(specs, WrappedTorchNorm)

    def _model(self, spec, stage):
        args, place = self.args, {"ignore_virtual": False, "vp_stage": stage}
        if args.position_embedding_type == "yarn":  # The config has no fields for these.
            self.config.yarn_correction_range_round_to_int = True
            for name in _YARN.split():
                setattr(self.config, f"yarn_{name.removeprefix('yarn_')}", getattr(args, name))
        model = GPTModel(
            self.config,
            spec,
            args.padded_vocab_size,
            args.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(**place),
            post_process=parallel_state.is_pipeline_last_stage(**place),
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=args.position_embedding_type,
            rotary_percent=args.rotary_percent,
            rotary_base=args.rotary_base,
            seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
            vp_stage=stage,
        )
        for weight in model.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(weight)
        return model.cuda()

    def _replicated(self, model):
        args = self.args
        ddp_config = _from_args(
            DistributedDataParallelConfig,
            args,
            grad_reduce_in_fp32=args.accumulate_allreduce_grads_in_fp32,
            bucket_size=args.ddp_bucket_size,
        )
        module = Float16Module(self.config, model) if args.bf16 or args.fp16 else model
        return DistributedDataParallel(
            self.config, ddp_config, module, disable_bucketing=bool(model.vp_stage)
        )


def _from_args(config_class, args, **settings):
    names = {field.name for field in dataclasses.fields(config_class)} & vars(args).keys()
    return config_class(**{name: getattr(args, name) for name in names} | settings)


def _transformer_config(args):
    is_latent = args.multi_latent_attention
    return _from_args(
        MLATransformerConfig if is_latent else TransformerConfig,
        args,
        **{"rope_type": args.rope_type or "yarn"} if is_latent else {},
        num_moe_experts=args.num_experts,
        num_query_groups=args.num_query_groups if args.group_query_attention else None,
        activation_func=_activation(args),
        gated_linear_unit=args.swiglu,
        bias_activation_fusion=args.bias_swiglu_fusion if args.swiglu else args.bias_gelu_fusion,
        pipeline_dtype=args.params_dtype,
        batch_p2p_comm=not args.overlap_p2p_comm,
        deallocate_pipeline_outputs=False,  # It would free what Gloo is still sending.
    )


def _activation(args):
    if args.squared_relu:
        from megatron.core.activations import squared_relu  # Version 0.13 lacks it.

        return squared_relu
    return F.silu if args.swiglu else F.gelu


def _scheduler(args, optimizer):
    """Its steps are samples."""
    return OptimizerParamScheduler(
        optimizer,
        init_lr=args.lr_warmup_init,
        max_lr=args.lr,
        min_lr=args.min_lr,
        lr_warmup_steps=args.lr_warmup_iters * args.global_batch_size,
        lr_decay_steps=args.lr_decay_iters * args.global_batch_size,
        lr_decay_style=args.lr_decay_style,
        start_wd=args.start_weight_decay,
        end_wd=args.end_weight_decay,
        wd_incr_steps=args.train_iters * args.global_batch_size,
        wd_incr_style=args.weight_decay_incr_style,
    )


def _one_or_all(of_chunks):
    return of_chunks if len(of_chunks) > 1 else of_chunks[0]


def _forward(batches, model):
    batch = next(batches)
    inputs = batch["tokens"], batch["position_ids"], batch.get("attention_mask")
    return model(*inputs, labels=batch["labels"]), partial(_loss, batch["loss_mask"])


def _loss(mask, losses):
    """The schedule divides the sum by the count, and by the number of micro-batches."""
    total, count = (losses.float() * mask).sum(), mask.sum().int()
    return total, count, {"lm loss": torch.stack([total.detach(), count])}
