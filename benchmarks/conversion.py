"""Peak resident memory of converting a model in the shape of Llama 3.2 1B, both ways."""

import argparse
import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def write_model(folder: Path) -> None:
    import torch

    from megatron.checkpoint.tensor_file import write_tensors
    from megatron.model.gpt import gpt
    from megatron.model.sketch import weight_shapes
    from megatron.pretrained.hf.families import LLAMA

    model, shapes = LLAMA.read_config(CONFIG), {}
    for name, shape in weight_shapes(gpt(model, 1), model).items():
        shapes |= LLAMA.counterpart(name, model).shapes(shape)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    values = (torch.rand(shape, dtype=torch.bfloat16) for shape in shapes.values())
    write_tensors(folder / "model.safetensors", shapes, torch.bfloat16, values)
    print(f"{sum(map(math.prod, shapes.values())):,} parameters in bf16")


def measure(label: str, size: int, *words: object) -> None:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode, peak = status, usage.ru_maxrss * 1024
    assert status == 0
    seconds = time.perf_counter() - start
    print(f"{label:14}{peak / 1e9:5.2f} GB, {peak / size:.2f} of the model's file, {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="with 10 GB of room")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as scratch:
        theirs, ours, back = (Path(scratch, name) for name in ("theirs", "ours", "back"))
        # In a process of its own, since a child starts with its parent's peak.
        writer = multiprocessing.get_context("spawn").Process(target=write_model, args=(theirs,))
        writer.start()
        writer.join()
        size, convert = (theirs / "model.safetensors").stat().st_size, ("-m", "megatron", "convert")
        measure("import torch", size, "-c", "import torch")
        measure("--from-hf", size, *convert, "--from-hf", theirs, "--save", ours)
        measure("--to-hf", size, *convert, "--to-hf", back, "--load", ours)


if __name__ == "__main__":
    main()
