#!/usr/bin/env bash
# A model of Llama-3.1-8B's shape at 131,072 tokens a sample, on 32 GPUs of 80 GB. TP 2 and CP 8
# share each sample among two nodes, so nothing is recomputed. The job requeues itself until the run
# is finished. Flags that you add beat those below.
#
#SBATCH --job-name=llama-8b-128k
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
RUN=${RUN:-runs/llama-8b-128k}

srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" megatron pretrain \
    --tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 8 \
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --swiglu \
    --num-attention-heads 32 --group-query-attention --num-query-groups 8 \
    --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights \
    --position-embedding-type rope --rotary-base 500000 --use-rope-scaling \
    --seq-length 131072 --hidden-dropout 0 --attention-dropout 0 \
    --micro-batch-size 1 --global-batch-size 32 --train-tokens 10_000_000_000 --bf16 \
    --lr 3e-5 --min-lr 3e-6 --lr-decay-style cosine --lr-warmup-fraction 0.02 \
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
