#!/usr/bin/env bash
# GPT-2 124M on one GPU, or on the CPU if there is none. Flags that you add beat those below.
# Run it again to resume.
set -euo pipefail

DATA=${DATA:-corpus_text_document} # from tools/preprocess_data.py
VOCAB=${VOCAB:-vocab.json}
MERGES=${MERGES:-merges.txt}
RUN=${RUN:-runs/gpt2-124m}

python "$(dirname "$0")/../pretrain_gpt.py" \
    --num-layers 12 --hidden-size 768 --num-attention-heads 12 \
    --seq-length 1024 --max-position-embeddings 1024 \
    --micro-batch-size 16 --global-batch-size 512 --train-iters 20_000 --bf16 \
    --lr 6e-4 --min-lr 6e-5 --lr-decay-style cosine --lr-warmup-fraction 0.035 \
    --adam-beta2 0.95 --weight-decay 0.1 --clip-grad 1.0 \
    --data-path "$DATA" --split 949,50,1 --vocab-file "$VOCAB" --merge-file "$MERGES" \
    --log-interval 10 --eval-interval 500 --eval-iters 10 --tensorboard-dir "$RUN/tensorboard" \
    --save "$RUN/checkpoints" --load "$RUN/checkpoints" --save-interval 1000 \
    "$@"
