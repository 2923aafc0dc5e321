"""NVIDIA's megatron-core, under the trainer of our tests. Here `megatron` is its package.

It runs without Transformer Engine and Apex, which need a GPU. With `fused`, PyTorch's fused
attention, AdamW and clipping stand in for theirs.
"""

from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.full_cuda_graph import FullCudaGraphWrapper
from megatron.core.optimizer import clip_grads
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from benchmarks.training.contenders import model_flags
from benchmarks.training.plain_gpt import batches
from benchmarks.training.scenarios import Scenario
from tests.megatron_core.trainer.arguments import parse
from tests.megatron_core.trainer.layers import layer_spec
from tests.megatron_core.trainer.on_cpu import use_cpu
from tests.megatron_core.trainer.training import Trainer

Step = Callable[[], float]


def on_cpu(scenario: Scenario, fused: bool = False, flags: str = "", layout: str = "") -> Step:
    """Cut where our `flops` partition cuts: the head costs about two blocks."""
    use_cpu()
    dist.init_process_group("gloo")
    flags += f" {model_flags(scenario)} --nproc {scenario.ranks} --use-cpu-initialization"
    if scenario.ranks > scenario.tp * scenario.pp:
        flags += " --overlap-grad-reduce --ddp-bucket-size 2000000"
    if scenario.pp > 1:
        flags += f" --pipeline-model-parallel-layout {layout or 'Etttt|ttL'}"
    return _steps(scenario, _parsed(flags), fused)


def on_null_gpu(text: Scenario, flags: str) -> tuple[Step, int]:
    """A step on the tokens of `text`, and how many times it runs a block."""
    args = _parsed(flags)
    # Its graph of a whole iteration fails to capture in a pipeline, which gets one for each block.
    if args.cuda_graph_impl == "local" and args.pipeline_model_parallel_size == 1:
        args.cuda_graph_scope = "full_iteration"
    shape = {"length": args.seq_length, "micro_batch": args.micro_batch_size}
    step = _steps(replace(text, batch=args.global_batch_size, **shape), args, fused=True)
    micro_batches = args.global_batch_size // args.micro_batch_size // args.data_parallel_size
    return step, args.num_layers // args.pipeline_model_parallel_size * micro_batches


def _parsed(flags: str) -> Namespace:
    return parse([*flags.split(), "--cross-entropy-loss-fusion", "--train-iters", "2000"])[0]


def _steps(scenario: Scenario, args: Namespace, fused: bool) -> Step:
    spec = layer_spec(args)
    if fused:
        spec.submodules.self_attention.submodules.core_attention = _FusedAttention
        clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = _fused_norm, _fused_scale
    trainer = Trainer(args, spec)
    for block in trainer.models[0].decoder.layers if scenario.compiles_blocks else ():
        # The experts' shapes change with every step, so the MLP is left alone.
        for part in block.input_layernorm, block.self_attention, block.pre_mlp_layernorm:
            part.compile(dynamic=False)
    for group in trainer.optimizer.param_groups:
        group["fused"] = fused or None
    if args.cuda_graph_scope == "full_iteration":
        trainer.forward_backward = FullCudaGraphWrapper(trainer.forward_backward)
    data = [_micro_batches(scenario, args.data_parallel_size, not fused) for _ in trainer.chunks]
    return lambda: trainer.step(data)[0] or 0.0


def _micro_batches(scenario: Scenario, replicas: int, masks: bool) -> Iterator[dict[str, Tensor]]:
    length, device = scenario.length, scenario.device
    constant = {
        "position_ids": torch.arange(length, device=device).repeat(scenario.micro_batch, 1),
        "loss_mask": torch.ones(scenario.micro_batch, length, device=device),
    }
    if masks:
        constant["attention_mask"] = torch.ones(1, 1, length, length, device=device).triu(1).bool()
    for step in batches(scenario, parallel_state.get_data_parallel_rank(), replicas):
        yield from ({"tokens": tokens, "labels": labels, **constant} for tokens, labels in step)


def _fused_norm(
    _chunk: int, _flag: Tensor, lists: list[list[Tensor]], _: bool
) -> tuple[Tensor, None]:
    return torch.stack(torch._foreach_norm(lists[0])).norm().view(1), None


def _fused_scale(_chunk: int, _flag: Tensor, lists: list[list[Tensor]], scale: float) -> None:
    torch._foreach_mul_(lists[0], scale)


class _FusedAttention(nn.Module):
    def __init__(self, config: TransformerConfig, **_: object) -> None:
        super().__init__()
        self.dropout = config.attention_dropout

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object
    ) -> Tensor:
        heads = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        mixed = F.scaled_dot_product_attention(
            *heads, dropout_p=self.dropout, is_causal=True, enable_gqa=key.shape != query.shape
        )
        return mixed.permute(2, 0, 1, 3).flatten(2)
