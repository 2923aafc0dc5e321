#!/usr/bin/env bash
# GPT 6.7B on whichever 2 to 8 nodes are free. Each start chooses a layout for the nodes that it
# got. So after the time limit or a lost node, the requeued job goes on with more or fewer, and with
# the same losses. Flags that you add beat those below, and those of a layout stay fixed.
#
#SBATCH --job-name=gpt-any-nodes
#SBATCH --nodes=2-8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append
set -euo pipefail

DATA=${DATA:-corpus_text_document} # from preprocess.sbatch
VOCAB=${VOCAB:-vocab.json}
MERGES=${MERGES:-merges.txt}
RUN=${RUN:-runs/gpt-any-nodes}

# The batch is 16 x 3 x 5 x 7 samples, so that each of those numbers of nodes can share it.
# Only srun counts tasks: given them in #SBATCH, a requeued job waits for as many nodes as it had.
srun --kill-on-bad-exit --ntasks-per-node "$SLURM_GPUS_ON_NODE" \
    --cpus-per-task $((SLURM_CPUS_ON_NODE / SLURM_GPUS_ON_NODE)) megatron pretrain --layout auto \
    --num-layers 32 --hidden-size 4096 --num-attention-heads 32 \
    --seq-length 2048 --max-position-embeddings 2048 \
    --global-batch-size 1680 --train-tokens 142_000_000_000 --bf16 \
    --lr 1.2e-4 --min-lr 1.2e-5 --lr-decay-style cosine --lr-warmup-fraction 0.01 \
    --adam-beta2 0.95 --weight-decay 0.1 \
    --data-path "$DATA" --split 949,50,1 --vocab-file "$VOCAB" --merge-file "$MERGES" \
    --log-interval 10 --eval-interval 1000 --eval-iters 10 --tensorboard-dir "$RUN/tensorboard" \
    --save "$RUN/checkpoints" --load "$RUN/checkpoints" --save-interval 100 \
    --keep-last 3 --keep-every 10_000 --kill-switch-path "$RUN/stop" \
    "$@"

# Only a signal or the time limit leaves this file. After a lost node, SLURM requeues the job.
if [ -e "$RUN/checkpoints/interrupted" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
