"""Writes a trained model as a folder that transformers loads."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from megatron.checkpoint.tensor_file import write_tensors
from megatron.config.errors import UserError
from megatron.config.model import ModelConfig
from megatron.data.outputs import publish_folder
from megatron.data.tokenizer import FILE_NAMES, NullTokenizer, Tokenizer
from megatron.data.tokenizer.base import GENERATION_FILE
from megatron.data.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.data.tokenizer.pretrained import SIDE_FILES
from megatron.parallel.boxes import Box, Shape
from megatron.pretrained.growth import Grown
from megatron.pretrained.hf.conventions import Conventional, conventional
from megatron.pretrained.hf.exported_tokenizer import (
    for_scoring,
    splits_as_qwen,
    with_trained_format,
)
from megatron.pretrained.hf.families import FAMILIES
from megatron.pretrained.hf.family import SCORE, Family
from megatron.pretrained.hf.generation_config import TOKEN_KEYS, exported_generation
from megatron.pretrained.hf.source import CONFIG
from megatron.pretrained.hf.tensors import Counterpart
from megatron.pretrained.hf.tokenizer_files import DESCRIPTION, write_json, write_tokenizer
from megatron.pretrained.hf.weight_files import INDEX, SINGLE_FILE
from megatron.pretrained.reader import Pretrained, require_own_layers

_BYTES_A_FILE = 5 * 10**9
ADAPTER_CONFIG = "adapter_config.json"
#: Left from another model, any of these would change what transformers loads.
TOKENIZER_FILES = DESCRIPTION, *FILE_NAMES, *SIDE_FILES
_REPLACED = "model*.safetensors", INDEX, ADAPTER_CONFIG, *TOKENIZER_FILES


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


class Exported:
    """A model and its tokenizer in the form that transformers is given."""

    def __init__(self, source: Pretrained, family: Family) -> None:
        self.source, self.family, self.is_reward = source, family, SCORE in source.shapes
        self.tokenizer = own = source.tokenizer() or NullTokenizer(source.model.vocab_rows(0))
        self._amended = amended = _amended_tokenizer(source, own)
        self.model = Conventional(Grown(source, own, amended) if amended else source, family)
        #: The buffers come first, so that their float32 is aligned in a file of 16 bits.
        self.shapes = self.model.buffers | self.model.shapes
        self.generation = exported_generation(amended or own)

    @property
    def pad_token_id(self) -> int:
        """A reward model's padding. Where text is ids, any but the end id can pad."""
        tokenizer = self._amended or self.tokenizer
        is_text = isinstance(tokenizer, HuggingFaceTokenizer)
        return tokenizer.encode_bare(tokenizer.settings["pad_token"])[-1] if is_text else 0

    def notices(self) -> Iterator[str]:
        has_text = not isinstance(self.tokenizer, NullTokenizer)
        if self.family.model_type == "qwen2" and has_text and not splits_as_qwen(self.tokenizer):
            yield (
                "AutoTokenizer splits text by Qwen's rules for any Qwen2 model, so it would give "
                "other ids. Load the tokenizer with PreTrainedTokenizerFast.from_pretrained."
            )
        config = self.family.write_config(self.model.model)
        newer, older = map(self.family.read_config, (config, config | {"rope_parameters": None}))
        if newer.canonical() != older.canonical():
            yield (
                "Only transformers 5 reads the rotary settings that its layers with a window have. "
                "Version 4 would give other logits, without an error."
            )

    def counterpart(self, name: str) -> Counterpart:
        if (counterpart := self.family.counterpart(name, self.model.model)) is None:
            raise UserError(f"{self.family.name} has no place for {name} of {self.source.name}.")
        return counterpart

    def values(self, name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        """The elements of a weight's counterparts, in order."""
        whole, counterpart = Box.whole(self.shapes[name]), self.counterpart(name)
        if counterpart.is_stack:
            for expert in (each for band in whole.bands() for each in self.model.read(name, band)):
                yield from counterpart.form.theirs(expert.to(dtype), counterpart.order)
            return
        if counterpart.is_same:  # as the embedding is, which may be a quarter of the model
            yield from (self.model.read(name, band).to(dtype) for band in whole.bands())
            return
        ours = torch.empty(whole.shape, dtype=dtype)
        for band in whole.bands():
            ours[band.within(whole)] = self.model.read(name, band)
        yield from counterpart.form.theirs(ours, counterpart.order)

    def write_tokenizer(self, folder: Path) -> None:
        write_tokenizer(folder, self.tokenizer, self._amended)
        if not self.is_reward:
            write_json(folder / GENERATION_FILE, self.generation)


def export(
    source: Pretrained, family: Family, folder: Path, dtype_name: str, *, overwrite: bool = False
) -> list[str]:
    """Writes the model, its tokenizer and its configs, and gives notices for the user.

    The folder appears only when it is whole.
    """
    exported = Exported(source, family)
    config = family.write_config(exported.model.model) | {
        "architectures": [family.classes[exported.is_reward]],
        "torch_dtype": dtype_name,
        **{key: exported.generation.get(key) for key in TOKEN_KEYS},
        "eos_token_id": exported.tokenizer.eod,
    }
    if exported.is_reward:
        config |= {"id2label": {"0": "reward"}, "pad_token_id": exported.pad_token_id}
    with publish_folder(folder, overwrite=overwrite, last=CONFIG, replaces=_REPLACED) as draft:
        _write_weights(exported, draft, getattr(torch, dtype_name))
        exported.write_tokenizer(draft)
        write_json(draft / CONFIG, config)
    return list(exported.notices())


def _amended_tokenizer(source: Pretrained, tokenizer: Tokenizer) -> HuggingFaceTokenizer | None:
    """A post-trained model's tokenizer, with what transformers needs to use it as we do."""
    if source.checkpoint is None or isinstance(tokenizer, NullTokenizer):
        return None
    command = source.checkpoint.manifest.run["flags"].get("command", "pretrain")
    if SCORE in source.shapes:
        return for_scoring(with_trained_format(tokenizer))
    return None if command == "pretrain" else with_trained_format(tokenizer)


def _write_weights(exported: Exported, folder: Path, dtype: torch.dtype) -> None:
    files: list[dict[str, Shape]] = [{}]
    size = total = 0
    dtypes = dict.fromkeys(exported.shapes, dtype)
    dtypes |= dict.fromkeys(exported.model.buffers, torch.float32)
    for name, shape in exported.shapes.items():
        own = dtypes[name].itemsize * math.prod(shape)
        if size and size + own > _BYTES_A_FILE:
            files, size = [*files, {}], 0
        files[-1][name], size, total = shape, size + own, total + own
    homes: dict[str, str] = {}
    for number, weights in enumerate(files, start=1):
        file = f"model-{number:05d}-of-{len(files):05d}.safetensors" if files[1:] else SINGLE_FILE
        theirs = {name: exported.counterpart(name).shapes(shape) for name, shape in weights.items()}
        shapes = {key: shape for each in theirs.values() for key, shape in each.items()}
        values = (part for name in weights for part in exported.values(name, dtypes[name]))
        types = {key: dtypes[name] for name, each in theirs.items() for key in each}
        write_tensors(folder / file, shapes, types, values)
        homes |= dict.fromkeys(shapes, file)
    if files[1:]:
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": homes})
