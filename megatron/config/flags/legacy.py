"""Megatron's flags that have no field here: those without effect, and those that we refuse."""

import argparse
from collections.abc import Sequence
from typing import Any

from megatron.config.errors import UserError

#: Flags that cannot change a GPT's results, by the number of values that they take.
WITHOUT_EFFECT: dict[int | str, str] = {
    0: """
        --abort-on-unmet-fused-kernel-constraints --adlr-autoresume --async-save
        --attention-softmax-in-fp32
        --bert-no-binary-head --biencoder-shared-query-context-model --checkpoint-in-cpu
        --contigious-checkpointing --cpu-optimizer --cpu_torch_adam
        --deepspeed-activation-checkpointing --deepspeed_mpi --distribute-checkpointed-activations
        --fp16-lm-cross-entropy --loss-on-targets-only
        --memory-centric-tiled-linear --mmap-warmup --no-bias-dropout-fusion --no-load-rng
        --no-masked-softmax-fusion --no-pipeline-parallel --no-query-key-layer-scaling --no-save-rng
        --no-scatter-gather-tensors-in-pipeline --overlap-grad-reduce --overlap-param-gather
        --partition-activations --profile-backward --retriever-score-scaling
        --reweight-loss-based-on-position-frequency --scattered-embeddings
        --split-transformers --sync-tp-duplicated-parameters --synchronize-each-layer
        --universal-checkpoint --use-contiguous-buffers-in-ddp --use-cpu-initialization
        --use-flash-attn --use-one-sent-docs --use-pin-memory --zero-contigious-gradients
        --zero-reduce-scatter
        --log-throughput --no-gradient-accumulation-fusion --no-rope-fusion --use-mcore-models
    """,
    1: """
        --DDP-impl --adlr-autoresume-interval --bert-load --biencoder-projection-dim
        --block-data-path --codecarbon-dir --data-impl --decoder-seq-length --embedding-path
        --evidence-data-path --ict-head-size --ict-load --img-dim --indexer-batch-size
        --indexer-log-interval --mask-prob --mean-noise-span-length
        --noise-density --num-channels --num-classes --num-workers --onnx-safe --patch-dim
        --query-in-block-prob --remote-device --retriever-seq-length --sample-rate
        --short-seq-prob --tensorboard-queue-size --tile-factor --titles-data-path
        --valid-num-workers --zero-allgather-bucket-size --zero-reduce-bucket-size
        --ckpt-format --transformer-impl
    """,
    "?": "--lazy-mpu-init",
    "+": "--retriever-report-topk-accuracies",
}

#: Each with what to do instead.
REFUSED = {
    "--batch-size": "Use --micro-batch-size.",
    "--model-parallel-size": "Use --tensor-model-parallel-size.",
    "--inference-tp-size": "Generation and training share --tensor-model-parallel-size.",
    "--per-device-training-batch-size": "Use --micro-batch-size.",
    "--warmup": "Use --lr-warmup-fraction.",
    "--use-bnb-optimizer": "Drop it; --zero-stage 1 saves optimizer memory without 8-bit state.",
    "--use-rotary-position-embeddings": "Use --position-embedding-type rope.",
    "--no-position-embedding": "Use --position-embedding-type alone: rope, alibi or none.",
    "--init-method-xavier-uniform": "Drop it; weights start normal, with --init-method-std.",
    "--curriculum-learning": "Drop it; every sample has --seq-length tokens.",
}

#: Axes that we lack. A size of 1 has no effect, and any other is refused with this advice.
ONLY_ONE = {
    "--context-parallel-size": "Split long sequences with TP and --sequence-parallel.",
    "--expert-model-parallel-size": "Drop it; there are no mixture-of-experts layers.",
}


def add_legacy_flags(parser: argparse.ArgumentParser) -> None:
    """Accept them all, out of sight of --help. Those typed are collected in `without_effect`."""
    for values, names in WITHOUT_EFFECT.items():
        for name in names.split():
            parser.add_argument(
                name, action=_Collect, nargs=values, dest="without_effect", help=argparse.SUPPRESS
            )
    for name in ONLY_ONE:
        parser.add_argument(
            name, action=_Collect, type=int, dest="without_effect", help=argparse.SUPPRESS
        )
    for name in REFUSED:
        parser.add_argument(name, action=Refuse, nargs="*", help=argparse.SUPPRESS)


class _Collect(argparse.Action):
    def __call__(
        self,
        parser: Any,
        namespace: Any,
        values: str | Sequence[Any] | None,
        name: str | None = None,
    ) -> None:
        if name in ONLY_ONE and str(values) != "1":
            raise UserError(f"{name} {values} is not supported, only 1. {ONLY_ONE[name]}")
        setattr(namespace, self.dest, [*getattr(namespace, self.dest, []), name])


class Refuse(argparse.Action):
    """Refuses its flag, and says what to do instead."""

    def __call__(
        self,
        parser: Any,
        namespace: Any,
        values: str | Sequence[Any] | None,
        name: str | None = None,
    ) -> None:
        raise UserError(f"{name} is not supported. {REFUSED[self.option_strings[0]]}")
