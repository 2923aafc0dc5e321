#!/usr/bin/env bash
# GPT 175B on 512 GPUs of 80 GB: TP 8 within a node, an interleaved PP 8, and DP 8. srun starts a
# rank for each GPU, and the job requeues itself until the run is finished. The same flags serve
# 32, 128 and 256 nodes. Flags that you add beat those below.
#
#SBATCH --job-name=gpt-175b
#SBATCH --nodes=64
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

DATA=${DATA:-corpus_text_document} # from preprocess.sbatch
VOCAB=${VOCAB:-vocab.json}
MERGES=${MERGES:-merges.txt}
RUN=${RUN:-runs/gpt-175b}

srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" megatron pretrain \
    --tensor-model-parallel-size 8 --sequence-parallel \
    --pipeline-model-parallel-size 8 --num-layers-per-virtual-pipeline-stage 4 \
    --num-layers 96 --hidden-size 12288 --num-attention-heads 96 --init-method-std 0.006 \
    --seq-length 2048 --max-position-embeddings 2048 --hidden-dropout 0 --attention-dropout 0 \
    --micro-batch-size 1 --global-batch-size 1536 --rampup-batch-size 192 32 9_765_625 \
    --train-samples 146_484_375 --bf16 \
    --lr 6e-5 --min-lr 6e-6 --lr-decay-style cosine \
    --lr-decay-samples 126_953_125 --lr-warmup-samples 183_105 \
    --adam-beta2 0.95 --weight-decay 0.1 \
    --data-path "$DATA" --split 989,10,1 --vocab-file "$VOCAB" --merge-file "$MERGES" \
    --data-cache-path "$RUN/indexes" --check-replicas-interval 1000 \
    --log-interval 1 --eval-interval 1000 --eval-iters 10 --tensorboard-dir "$RUN/tensorboard" \
    --save "$RUN/checkpoints" --load "$RUN/checkpoints" --save-interval 250 \
    --keep-last 4 --keep-every 10_000 --kill-switch-path "$RUN/stop" \
    "$@"

# Only a signal or the time limit leaves this file. After a failure or scancel we never get here.
if [ -e "$RUN/checkpoints/interrupted" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
