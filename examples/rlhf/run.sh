#!/usr/bin/env bash
# Teaches Pythia-70M to answer cheerfully: SFT, a reward model and PPO. Run it again to resume.
set -euo pipefail
TASK="$(dirname "$0")/cheerful.py"
OUT=${1:-rlhf-example}

[ -e "$OUT/questions.jsonl" ] || python "$TASK" write "$OUT"

# Pythia-70M loses too much in bf16, so a GPU gets --tf32. A CPU ignores that.
megatron rlhf --pretrained-checkpoint EleutherAI/pythia-70m --save "$OUT" --tf32 \
    --data-path "$OUT/pairs.jsonl" --split 90,10,0 --metrics-file "$OUT/metrics.jsonl" \
    --seq-length 32 --micro-batch-size 16 --log-interval 5 --eval-iters 2 \
    --sft-flags "--data-path '$OUT/answers.jsonl' --train-iters 30 --lr 5e-5" \
    --reward-flags "--train-iters 40 --lr 2e-5 --lr-warmup-iters 5" \
    --ppo-flags "--train-iters 40 --lr 5e-6 --max-answer-seq-len 10 --kl-coef 0.3"

# These questions are about things that no step has seen.
megatron reward --pretrained-checkpoint "$OUT/reward" --eval-only --eval-iters 10 \
    --valid-data-path "$OUT/held_out_pairs.jsonl" --seq-length 32 --micro-batch-size 20
for step in sft ppo; do
    megatron generate --load "$OUT/$step" --prompts-file "$OUT/questions.jsonl" --num-samples 4 \
        --max-new-tokens 10 --micro-batch-size 32 --genfile "$OUT/after-$step.jsonl" --overwrite \
        > /dev/null
done
python "$TASK" judge "$OUT/after-sft.jsonl" "$OUT/after-ppo.jsonl"
echo "Talk to it: megatron generate --load $OUT/ppo --chat"
