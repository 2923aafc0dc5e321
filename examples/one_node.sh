#!/usr/bin/env bash
# GPT 6.7B on the GPUs of one node, written as a Megatron-DeepSpeed script is.
# Flags that you add beat those below. Run it again to resume, on any number of GPUs.
set -euo pipefail

GPUS=${GPUS:-8}
DATA=${DATA:-corpus_text_document} # from tools/preprocess_data.py
VOCAB=${VOCAB:-vocab.json}
MERGES=${MERGES:-merges.txt}
RUN=${RUN:-runs/gpt-6.7b}
HERE=$(dirname "$0")

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "$GPUS" "$HERE/../pretrain_gpt.py" \
    --tensor-model-parallel-size 1 --pipeline-model-parallel-size 2 \
    --num-layers 32 --hidden-size 4096 --num-attention-heads 32 \
    --seq-length 2048 --max-position-embeddings 2048 \
    --micro-batch-size 2 --global-batch-size 2048 --train-samples 69_335_938 \
    --fp16 --checkpoint-activations --seed 42 \
    --lr 1.2e-4 --min-lr 1.2e-5 --lr-decay-style cosine \
    --lr-decay-samples 126_953_125 --lr-warmup-samples 183_105 \
    --adam-beta2 0.95 --weight-decay 0.1 \
    --data-path "$DATA" --split 949,50,1 --vocab-file "$VOCAB" --merge-file "$MERGES" \
    --log-interval 1 --eval-interval 300 --tensorboard-dir "$RUN/tensorboard" \
    --save "$RUN/checkpoints" --load "$RUN/checkpoints" --save-interval 300 \
    --deepspeed --deepspeed_config "$HERE/ds_config.json" \
    "$@"
