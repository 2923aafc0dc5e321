#!/usr/bin/env bash
# A short check of a new cluster: its cards, links, arithmetic and speed. It needs no data.
# Flags that you add beat those in FLAGS.
#
#SBATCH --job-name=check-cluster
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=20:00
#SBATCH --output=%x-%j.out
set -euo pipefail

SRUN=(srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK")
LAYOUT=(--tensor-model-parallel-size "${TP:-2}" --pipeline-model-parallel-size "${PP:-2}")
FLAGS=(
    "${LAYOUT[@]}" --num-layers 32 --hidden-size 4096 --num-attention-heads 32
    --seq-length 2048 --max-position-embeddings 2048 --mock-data --vocab-size 50257
    --micro-batch-size 1 --global-batch-size $((8 * SLURM_NTASKS)) --train-iters 20 --bf16
    --lr 1e-5 --log-interval 5 --eval-iters 0 --distributed-timeout-minutes 3
    "$@"
)

echo "1. Does every GPU compute correctly, and as fast as the others?"
# Each task examines its own. None is killed for another's fault, so that all faults are named.
srun --kill-on-bad-exit=0 --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    megatron doctor --report "doctor-$SLURM_JOB_ID.json" --overwrite

echo "2. Are the links as fast as they should be?"
"${SRUN[@]}" megatron bandwidth "${LAYOUT[@]}" --megabytes "${MEGABYTES:-256}"

echo "3. Do all these GPUs together compute the gradients of one?"
"${SRUN[@]}" megatron verify "${FLAGS[@]}" --scale-down

echo "4. How fast does GPT 6.7B train?"
"${SRUN[@]}" megatron pretrain "${FLAGS[@]}"
