"""Writes a trained model as a folder that transformers loads."""

import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from megatron.checkpoint.pretrained import Pretrained
from megatron.checkpoint.tensor_file import write_tensors
from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.data.tokenizer import NullTokenizer
from megatron.hf.families import FAMILIES
from megatron.hf.family import SCORE, Family
from megatron.hf.source import CONFIG, INDEX, SINGLE_FILE
from megatron.hf.tensors import Counterpart
from megatron.hf.tokenizer_files import write_json, write_tokenizer
from megatron.parallel.boxes import Box

_BYTES_A_FILE = 5 * 10**9


def obstacles(model: ModelConfig, weights: Iterable[str]) -> dict[str, str | None]:
    """For each family, the first option or weight that it cannot express, if any."""
    names = list(weights)
    return {
        kind: family.obstacle(model)
        or next((f"the weight {n}" for n in names if not family.counterpart(n, model)), None)
        for kind, family in FAMILIES.items()
    }


def choose_family(source: Pretrained, wanted: str | None) -> Family:
    found = obstacles(source.model, source.shapes)
    kinds = [wanted] if wanted else list(found)
    if fitting := [kind for kind in kinds if found[kind] is None]:
        return FAMILIES[fitting[0]]
    reasons = "; ".join(f"{FAMILIES[kind].name} cannot express {found[kind]}" for kind in kinds)
    raise UserError(
        f"cannot export {source.name}: {reasons}. `megatron generate` runs it as it is."
    )


def export(source: Pretrained, family: Family, folder: Path, dtype_name: str) -> None:
    """The folder appears only when it is whole."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"--to-hf {folder} is not an empty folder. Remove it, or name another.")
    folder = folder.resolve()
    staging = folder.with_name(f"{folder.name}.megatron3d-partial")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        _write_weights(source, family, staging, getattr(torch, dtype_name))
        config = family.write_config(source.model) | {
            "architectures": [family.classes[SCORE in source.shapes]],
            "torch_dtype": dtype_name,
            **dict.fromkeys(("bos_token_id", "eos_token_id")),
        }
        if SCORE in source.shapes:
            config["id2label"] = {"0": "reward"}
        if tokenizer := source.tokenizer():
            write_tokenizer(staging, tokenizer)
        if tokenizer and not isinstance(tokenizer, NullTokenizer):
            start = next(iter(tokenizer.encode("")), tokenizer.eod)
            config |= {"bos_token_id": start, "eos_token_id": tokenizer.eod}
        write_json(staging / CONFIG, config)
        if not folder.exists():
            staging.rename(folder)
            return
        # A shell may be in it. Without its config, it is no model yet.
        for file in sorted(staging.iterdir(), key=lambda each: each.name == CONFIG):
            shutil.move(file, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _write_weights(source: Pretrained, family: Family, folder: Path, dtype: torch.dtype) -> None:
    files: list[dict[str, Counterpart]] = [{}]
    size = total = 0
    for name, shape in source.shapes.items():
        counterpart, own = family.counterpart(name, source.model), dtype.itemsize * math.prod(shape)
        assert counterpart
        if size and size + own > _BYTES_A_FILE:
            files, size = [*files, {}], 0
        files[-1][name], size, total = counterpart, size + own, total + own
    homes: dict[str, str] = {}
    for number, weights in enumerate(files, start=1):
        file = f"model-{number:05d}-of-{len(files):05d}.safetensors" if files[1:] else SINGLE_FILE
        shapes = {k: v for n, c in weights.items() for k, v in c.shapes(source.shapes[n]).items()}
        values = (part for n, c in weights.items() for part in _values(source, n, c, dtype))
        write_tensors(folder / file, shapes, dtype, values)
        homes |= dict.fromkeys(shapes, file)
    if files[1:]:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": homes})


def _values(
    source: Pretrained, name: str, counterpart: Counterpart, dtype: torch.dtype
) -> Iterator[Tensor]:
    whole = Box.whole(source.shapes[name])
    if counterpart.is_same:  # as the embedding is, which may be a quarter of the model
        yield from (source.read(name, band).to(dtype) for band in whole.bands())
        return
    ours = torch.empty(whole.shape, dtype=dtype)
    for band in whole.bands():
        ours[band.within(whole)] = source.read(name, band)
    yield from counterpart.form.theirs(ours, counterpart.order)
