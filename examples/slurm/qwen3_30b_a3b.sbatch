#!/usr/bin/env bash
# A model of Qwen3-30B-A3B's shape on 32 GPUs of 80 GB. EP 8 keeps each token's way to its experts
# within a node, and PP 2 halves what a rank holds. The job requeues itself until the run is
# finished. Flags that you add beat those below.
#
#SBATCH --job-name=qwen3-30b-a3b
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@900
#SBATCH --requeue
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append
set -euo pipefail

DATA=${DATA:-corpus_text_document} # from megatron preprocess, with this tokenizer
TOKENIZER=${TOKENIZER:-tokenizer} # the folder of a Hugging Face tokenizer or model
RUN=${RUN:-runs/qwen3-30b-a3b}

srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" megatron pretrain \
    --expert-model-parallel-size 8 --pipeline-model-parallel-size 2 \
    --num-layers 48 --hidden-size 2048 --num-attention-heads 32 --kv-channels 128 \
    --group-query-attention --num-query-groups 4 --qk-layernorm --swiglu \
    --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768 \
    --moe-aux-loss-coeff 0.001 \
    --normalization RMSNorm --norm-epsilon 1e-6 --disable-bias-linear \
    --untie-embeddings-and-output-weights --position-embedding-type rope --rotary-base 1000000 \
    --seq-length 4096 --hidden-dropout 0 --attention-dropout 0 \
    --micro-batch-size 1 --global-batch-size 1024 --train-tokens 100_000_000_000 --bf16 \
    --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine --lr-warmup-fraction 0.02 \
    --adam-beta2 0.95 --weight-decay 0.1 \
    --data-path "$DATA" --split 990,9,1 \
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "$TOKENIZER" \
    --log-interval 1 --eval-interval 500 --eval-iters 10 --tensorboard-dir "$RUN/tensorboard" \
    --save "$RUN/checkpoints" --load "$RUN/checkpoints" --save-interval 250 \
    --keep-last 4 --keep-every 10_000 --kill-switch-path "$RUN/stop" \
    "$@"

# Only a signal or the time limit leaves this file. After a failure or scancel we never get here.
if [ -e "$RUN/checkpoints/interrupted" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
