#!/usr/bin/env bash
# GPT 1.3B on one node. srun starts a rank for each GPU, and the job requeues itself until the run
# is finished. Flags that you add beat those below.
#
#SBATCH --job-name=gpt-1.3b
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append
set -euo pipefail

DATA=${DATA:-corpus_text_document} # from preprocess.sbatch
VOCAB=${VOCAB:-vocab.json}
MERGES=${MERGES:-merges.txt}
RUN=${RUN:-runs/gpt-1.3b}

srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" megatron pretrain \
    --num-layers 24 --hidden-size 2048 --num-attention-heads 16 \
    --seq-length 2048 --max-position-embeddings 2048 \
    --micro-batch-size 4 --global-batch-size 512 --train-iters 100_000 --bf16 \
    --lr 2e-4 --min-lr 2e-5 --lr-decay-style cosine --lr-warmup-fraction 0.01 \
    --adam-beta2 0.95 --weight-decay 0.1 \
    --data-path "$DATA" --split 949,50,1 --vocab-file "$VOCAB" --merge-file "$MERGES" \
    --log-interval 10 --eval-interval 1000 --eval-iters 10 --tensorboard-dir "$RUN/tensorboard" \
    --save "$RUN/checkpoints" --load "$RUN/checkpoints" --save-interval 1000 \
    --keep-last 3 --keep-every 20_000 --kill-switch-path "$RUN/stop" \
    "$@"

# Only a signal or the time limit leaves this file. After a failure or scancel we never get here.
if [ -e "$RUN/checkpoints/interrupted" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
