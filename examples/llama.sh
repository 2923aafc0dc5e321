#!/usr/bin/env bash
# A Llama-type model of 1.1B parameters on one node, in the spellings of today's Megatron-LM.
# Flags that you add beat those below. Run it again to resume, on any number of GPUs.
set -euo pipefail

GPUS=${GPUS:-8}
DATA=${DATA:-corpus_text_document} # from tools/preprocess_data.py
TOKENIZER=${TOKENIZER:-tokenizer.model}
RUN=${RUN:-runs/llama-1.1b}

python "$(dirname "$0")/../pretrain_gpt.py" --nproc "$GPUS" --use-distributed-optimizer \
    --num-layers 22 --hidden-size 2048 --ffn-hidden-size 5632 --swiglu \
    --num-attention-heads 32 --group-query-attention --num-query-groups 4 \
    --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights \
    --position-embedding-type rope --seq-length 2048 \
    --hidden-dropout 0 --attention-dropout 0 \
    --micro-batch-size 4 --global-batch-size 1024 --train-iters 50_000 --bf16 \
    --lr 4e-4 --min-lr 4e-5 --lr-warmup-iters 2000 --lr-decay-style WSD --lr-wsd-decay-iters 5000 \
    --adam-beta2 0.95 --weight-decay 0.1 \
    --data-path "$DATA" --split 990,9,1 \
    --tokenizer-type Llama2Tokenizer --tokenizer-model "$TOKENIZER" \
    --log-interval 10 --eval-interval 1000 --eval-iters 10 --tensorboard-dir "$RUN/tensorboard" \
    --save "$RUN/checkpoints" --load "$RUN/checkpoints" --save-interval 1000 \
    "$@"
