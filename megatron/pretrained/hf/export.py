"""Writes a trained model as a folder that transformers loads."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from megatron.checkpoint.tensor_file import write_tensors
from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.data.files import JSON
from megatron.data.outputs import publish_folder
from megatron.data.tokenizer import FILE_NAMES, NullTokenizer, Tokenizer
from megatron.data.tokenizer.base import GENERATION_FILE
from megatron.data.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.data.tokenizer.pretrained import SIDE_FILES
from megatron.parallel.boxes import Box
from megatron.pretrained.growth import Grown
from megatron.pretrained.hf.conventions import Conventional, conventional
from megatron.pretrained.hf.exported_tokenizer import for_scoring, with_trained_format
from megatron.pretrained.hf.families import FAMILIES
from megatron.pretrained.hf.family import SCORE, Family
from megatron.pretrained.hf.generation_config import TOKEN_KEYS, exported_generation
from megatron.pretrained.hf.source import CONFIG
from megatron.pretrained.hf.tensors import Counterpart
from megatron.pretrained.hf.tokenizer_files import DESCRIPTION, write_json, write_tokenizer
from megatron.pretrained.hf.weight_files import INDEX, SINGLE_FILE
from megatron.pretrained.reader import Pretrained, require_own_layers

_BYTES_A_FILE = 5 * 10**9
#: Left from another model, any of these would change what transformers loads.
_REPLACED = "model*.safetensors", INDEX, DESCRIPTION, *FILE_NAMES, *SIDE_FILES


def obstacles(
    model: ModelConfig, weights: Iterable[str], first: str | None
) -> dict[str, str | None]:
    """For each family, the first option or weight that it cannot express, if any.

    They come in the order of preference, with `first` at the front.
    """
    names = list(weights)
    return {
        kind: family.obstacle(conventional(model, family))
        or next((f"the weight {n}" for n in names if not family.counterpart(n, model)), None)
        for kind, family in sorted(FAMILIES.items(), key=lambda item: item[0] != first)
    }


def choose_family(source: Pretrained, wanted: str | None) -> Family:
    require_own_layers(source.checkpoint, ())
    found = obstacles(source.model, source.shapes, source.model_type)
    kinds = [wanted] if wanted else list(found)
    if fitting := [kind for kind in kinds if found[kind] is None]:
        return FAMILIES[fitting[0]]
    alike: dict[str | None, list[str]] = {}
    for kind in kinds:
        alike.setdefault(found[kind], []).append(FAMILIES[kind].name)
    reasons = "; ".join(f"{', '.join(names)} cannot express {why}" for why, names in alike.items())
    raise UserError(f"cannot export {source.name}: {reasons}. Use it as a megatron3d checkpoint.")


def export(
    source: Pretrained, family: Family, folder: Path, dtype_name: str, *, overwrite: bool = False
) -> None:
    """Write the model, its tokenizer and its configs. The folder appears only when it is whole."""
    tokenizer = source.tokenizer() or NullTokenizer(source.model.vocab_rows(0))
    is_reward = SCORE in source.shapes
    amended = _amended_tokenizer(source, tokenizer)
    model = Conventional(Grown(source, tokenizer, amended) if amended else source, family)
    generation = exported_generation(amended or tokenizer)
    config = family.write_config(model.model) | {
        "architectures": [family.classes[is_reward]],
        "torch_dtype": dtype_name,
        **{key: generation.get(key) for key in TOKEN_KEYS},
        "eos_token_id": tokenizer.eod,
        **(_classifier(amended or tokenizer) if is_reward else {}),
    }
    with publish_folder(folder, overwrite=overwrite, last=CONFIG, replaces=_REPLACED) as draft:
        _write_weights(model, family, draft, getattr(torch, dtype_name))
        write_tokenizer(draft, tokenizer, amended)
        if not is_reward:
            write_json(draft / GENERATION_FILE, generation)
        write_json(draft / CONFIG, config)


def _amended_tokenizer(source: Pretrained, tokenizer: Tokenizer) -> HuggingFaceTokenizer | None:
    """A post-trained model's tokenizer, with what transformers needs to use it as we do."""
    if source.checkpoint is None or isinstance(tokenizer, NullTokenizer):
        return None
    command = source.checkpoint.manifest.run["flags"].get("command", "pretrain")
    if SCORE in source.shapes:
        return for_scoring(with_trained_format(tokenizer))
    return None if command == "pretrain" else with_trained_format(tokenizer)


def _classifier(tokenizer: Tokenizer) -> dict[str, JSON]:
    """A reward model's entries in config.json. Where text is ids, any but the end id can pad."""
    is_text = isinstance(tokenizer, HuggingFaceTokenizer)
    pad = tokenizer.encode_bare(tokenizer.settings["pad_token"])[-1] if is_text else 0
    return {"id2label": {"0": "reward"}, "pad_token_id": pad}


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
