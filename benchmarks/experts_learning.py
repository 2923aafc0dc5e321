"""Trains a mixture of experts and the dense model of its active size, on the same real text.

The text is the demo's: Python's standard library. A third run leaves the balancing loss out. Each
run goes on from its checkpoint, so the command may be stopped and started again.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from benchmarks.python_text import TOKENIZER, megatron, prepare

COMMON = f"""
    --num-layers 3 --hidden-size 64 --num-attention-heads 2 --swiglu --normalization RMSNorm
    --disable-bias-linear --position-embedding-type rope --hidden-dropout 0 --attention-dropout 0
    --seq-length 128 --micro-batch-size 16 --global-batch-size 16 --train-iters 1500
    --lr 6e-3 --lr-warmup-iters 100 --lr-decay-style linear --adam-beta2 0.95
    --data-path python_text_document --split 95,5,0 --data-cache-path indexes {TOKENIZER}
    --eval-interval 150 --eval-iters 20 --save-interval 300 --log-interval 150 --device cpu
"""
EXPERTS = "--num-experts 16 --moe-router-topk 2 --moe-ffn-hidden-size 96"
RUNS = {
    # The eight further columns make up for the router.
    "dense": "--ffn-hidden-size 200",
    "experts": f"{EXPERTS} --moe-aux-loss-coeff 0.01 --moe-aux-loss-samples 1",
    "unbalanced": EXPERTS,
}


def report(name: str, metrics: Path) -> str:
    rows = [json.loads(line) for line in metrics.read_text(encoding="utf-8").splitlines()]
    steps = [row for row in rows if "grad_norm" in row][-100:]
    loads = (
        f"{key} {fmean(row[key] for row in steps):.2f}"
        for key in ("max_expert_load", "idle_experts")
        if key in steps[0]
    )
    validation = next(row["valid/loss"] for row in reversed(rows) if "valid/loss" in row)
    return ", ".join([f"{name}: validation loss {validation:.3f}", *loads])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/experts-learning"))
    folder = parser.parse_args().folder
    prepare(folder, vocab_size=1024, sample_size=1_000_000)
    outputs = "--save {0} --load {0} --metrics-file {0}.jsonl"
    for name, own in RUNS.items():
        megatron(folder, f"pretrain {COMMON} {own} {outputs.format(name)}")
    for name in RUNS:
        print(report(name, folder / f"{name}.jsonl"))
    files = " ".join(f"{name}.jsonl" for name in RUNS)
    charts = "--metric loss,max_expert_load,idle_experts --smoothing 30 --from-iteration 200"
    megatron(folder, f"plot {files} {charts} --output experts.png --overwrite")


if __name__ == "__main__":
    main()
