#!/usr/bin/env bash
# GPT 6.7B on four nodes, with one torchrun a node. Jobs of one name run one after another, and each
# resumes where the last one stopped or crashed. Flags that you add beat those below.
#
#   for _ in $(seq 20); do sbatch gpt_6.7b.sbatch; done
#
#SBATCH --job-name=gpt-6.7b
#SBATCH --dependency=singleton
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --output=%x-%j.out
#SBATCH --open-mode=append
set -euo pipefail

DATA=${DATA:-corpus_text_document} # from preprocess.sbatch
VOCAB=${VOCAB:-vocab.json}
MERGES=${MERGES:-merges.txt}
RUN=${RUN:-runs/gpt-6.7b}

# There is no --signal, since torchrun kills its ranks 30 s after one, and a step may take
# longer. The run stops by itself ahead of the time limit.
# The inner shell is there to read each node's own SLURM_NODEID.
srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --master-addr "$SLURMD_NODENAME" --master-port $((10000 + SLURM_JOB_ID % 10000)) \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 -m megatron pretrain \
    --tensor-model-parallel-size 1 --pipeline-model-parallel-size 2 --zero-stage 1 \
    --num-layers 32 --hidden-size 4096 --num-attention-heads 32 \
    --seq-length 2048 --max-position-embeddings 2048 \
    --micro-batch-size 2 --global-batch-size 2048 --train-samples 69_335_938 \
    --fp16 --initial-loss-scale 4096 --loss-scale-window 500 --checkpoint-activations --seed 42 \
    --lr 1.2e-4 --min-lr 1.2e-5 --lr-decay-style cosine \
    --lr-decay-samples 126_953_125 --lr-warmup-samples 183_105 \
    --adam-beta2 0.95 --weight-decay 0.1 \
    --data-path "$DATA" --split 949,50,1 --vocab-file "$VOCAB" --merge-file "$MERGES" \
    --log-interval 1 --eval-interval 300 --tensorboard-dir "$RUN/tensorboard" \
    --save "$RUN/checkpoints" --load "$RUN/checkpoints" --save-interval 300 \
    --keep-last 3 --keep-every 3000 --kill-switch-path "$RUN/stop" \
    "$@"

# The run has finished, or was told to stop, so the rest of the chain has nothing to do.
if [ ! -e "$RUN/checkpoints/interrupted" ]; then
    scancel --user "$SLURM_JOB_USER" --name "$SLURM_JOB_NAME" --state PENDING
fi
