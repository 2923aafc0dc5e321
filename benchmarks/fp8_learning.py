"""Trains one small model in bf16 and in both formats of FP8, and compares their validation losses.

The model is that of examples/small_modern.yaml at half the width, with Muon and with AdamW, on the
demo's text. A run in fp32 shows how far rounding alone moves the loss. Further flags go to every
run, such as `--seed 2` or `--device cuda`.
"""

import argparse
import json
import shutil
from itertools import product
from pathlib import Path

from benchmarks.python_text import megatron, prepare

RECIPE = Path(__file__).parents[1] / "examples/small_modern.yaml"
COMMON = f"""
    --config {RECIPE.name} --num-layers 3 --hidden-size 64 --ffn-hidden-size 192
    --micro-batch-size 8 --global-batch-size 8 --train-iters 300 --eval-iters 40
    --data-cache-path indexes --log-interval 100 --device cpu
"""
OPTIMIZERS = {"Muon": "", "AdamW": "--optimizer adam --lr 4e-3"}
PRECISIONS = {
    "bf16": "--bf16",
    "hybrid": "--bf16 --fp8-format hybrid",
    "e4m3": "--bf16 --fp8-format e4m3",
    "fp32": "",
}


def validation_loss(folder: Path, name: str, flags: str) -> float:
    metrics = folder / f"{name}.jsonl"
    metrics.unlink(missing_ok=True)
    megatron(folder, f"pretrain {flags} --metrics-file {metrics.name}")
    rows = map(json.loads, reversed(metrics.read_text(encoding="utf-8").splitlines()))
    return next(row["valid/loss"] for row in rows if "valid/loss" in row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, default=Path("build/fp8-learning"))
    options, further = parser.parse_known_args()
    prepare(options.folder, vocab_size=2048, sample_size=3_000_000)
    shutil.copy(RECIPE, options.folder)
    losses = {}
    for optimizer, precision in product(OPTIMIZERS, PRECISIONS):
        flags = " ".join([COMMON, OPTIMIZERS[optimizer], PRECISIONS[precision], *further])
        name = f"{optimizer}-{precision}"
        losses[optimizer, precision] = validation_loss(options.folder, name, flags)
    for (optimizer, precision), loss in losses.items():
        ratio = loss / losses[optimizer, "bf16"]
        print(f"{optimizer}, {precision}: validation loss {loss:.4f}, {ratio:.4f} times bf16's")


if __name__ == "__main__":
    main()
