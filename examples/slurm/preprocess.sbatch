#!/usr/bin/env bash
# Tokenizes a corpus as a job array, one shard a task. Submit it again after a failure: finished
# shards are kept. After a change of the input, add --overwrite.
# Flags that you add beat those below.
#
#   array=$(sbatch --parsable preprocess.sbatch)
#   sbatch --dependency=afterok:$array \
#       --wrap 'megatron merge --input shards --output-prefix corpus_text_document'
#
#SBATCH --job-name=preprocess
#SBATCH --array=0-63
#SBATCH --cpus-per-task=16
#SBATCH --time=4:00:00
#SBATCH --output=%x-%A-%a.out
set -euo pipefail

INPUT=${INPUT:-raw/*.jsonl}
VOCAB=${VOCAB:-vocab.json}
MERGES=${MERGES:-merges.txt}
SHARDS=${SHARDS:-shards}

megatron preprocess --input "$INPUT" --vocab-file "$VOCAB" --merge-file "$MERGES" --append-eod \
    --workers "$SLURM_CPUS_PER_TASK" --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" \
    --output-prefix "$SHARDS/corpus" \
    "$@"
