"""A folder that transformers' `save_pretrained` wrote, on disk or on the Hub."""

import re
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron.config.errors import UserError
from megatron.data.files import read_json_object
from megatron.data.hub import locate
from megatron.data.tokenizer import Tokenizer
from megatron.data.tokenizer.base import GENERATION_FILE
from megatron.data.tokenizer.pretrained import locate_tokenizer
from megatron.model.gpt import gpt
from megatron.model.sketch import weight_shapes
from megatron.parallel.boxes import Box, Shape
from megatron.pretrained.hf.families import FAMILIES
from megatron.pretrained.hf.family import SCORE
from megatron.pretrained.hf.generation_config import read_generation
from megatron.pretrained.hf.tensors import Counterpart
from megatron.pretrained.hf.tokenizer_files import DESCRIPTION, read_tokenizer
from megatron.pretrained.reader import Pretrained

CONFIG, SINGLE_FILE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_ROWS_COMPARED = 1024
#: Tables that older versions stored among the weights.
_BUFFERS = re.compile(r".*\.(attn|attention)\.(bias|masked_bias)|.*\.inv_freq")


class HuggingFaceModel(Pretrained):
    """A model in transformers' files. Its weights are fetched only when they are asked for."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = locate_tokenizer(name, [CONFIG, GENERATION_FILE], [DESCRIPTION])
        if not (self._folder / CONFIG).is_file():
            raise UserError(
                f"{name} is no Hugging Face folder, since it has no {CONFIG}. Check the path. A "
                "checkpoint of ours needs no --from-hf."
            )
        config = read_json_object(self._folder / CONFIG)
        if (kind := str(config.get("model_type"))) not in FAMILIES:
            raise UserError(f"{name} is of the type {kind}. Use one of {', '.join(FAMILIES)}.")
        if config.get("quantization_config"):
            raise UserError(f"{name} is quantized. Use the model that it was made from.")
        self.family = FAMILIES[kind]
        try:
            self.model = self.family.read_config(config)
        except (UserError, TypeError) as error:
            raise UserError(f"cannot use {name}: {str(error).rstrip('.')}.") from None
        self.generation = read_generation(self._folder, config, self.model.vocab_rows(0))
        self._assembled: tuple[str, Tensor] | None = None

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        shapes = weight_shapes(gpt(self.model, vocab_size=1), self.model)
        if "score.weight" in self.files:
            shapes.pop("head.words", None)
            shapes[SCORE] = 1, self.model.hidden_size
        left = {name for name in self.files if not _BUFFERS.fullmatch(name)} - {self._head}
        for ours, shape in shapes.items():
            for theirs, expected in self._counterpart(ours).shapes(shape).items():
                left.discard(self._stored_name(theirs))
                if (found := tuple(self._tensor(theirs).shape)) != expected:
                    raise UserError(
                        f"{theirs} is {found} in {self.name}, but its {CONFIG} makes it "
                        f"{expected}. Check that the files belong together."
                    )
        if "head.words" not in shapes and self._head in self.files and SCORE not in shapes:
            words = self._tensor(self.family.tensors["embedding.words"])
            if not torch.equal(words[:_ROWS_COMPARED], self._tensor(self._head)[:_ROWS_COMPARED]):
                raise UserError(
                    f"{self.name} has a head of its own, but its {CONFIG} ties it to the "
                    "embedding. Set tie_word_embeddings to false there."
                )
        if left:
            raise UserError(
                f"{self.name} has {min(left)}, for which its {CONFIG} has no place. Check that the "
                "files belong together."
            )
        return shapes

    @property
    def dtype(self) -> str:
        names = (each for ours in self.shapes for each in self._counterpart(ours).names)
        dtypes = {self._tensor(name).dtype for name in names}
        is_narrow = dtypes in ({torch.bfloat16}, {torch.float16})
        return str(dtypes.pop()).removeprefix("torch.") if is_narrow else "float32"

    def tokenizer(self) -> Tokenizer | None:
        if tokenizer := read_tokenizer(self._folder):
            tokenizer.generation = self.generation
        return tokenizer

    def read(self, name: str, box: Box) -> Tensor:
        names, form, order = counterpart = self._counterpart(name)
        index = box.within(Box.whole(self.shapes[name]))
        if counterpart.is_same:
            return self._tensor(names[0])[index]
        if self._assembled is None or self._assembled[0] != name:
            self._assembled = None
            self._assembled = name, form.ours([self._tensor(each) for each in names], order)
        return self._assembled[1][index]

    def _counterpart(self, name: str) -> Counterpart:
        counterpart = self.family.counterpart(name, self.model)
        assert counterpart
        return counterpart

    @property
    def _head(self) -> str:
        return self.family.tensors["head.words"]

    def _stored_name(self, name: str) -> str:
        """A base model's files lack the first part of each name. A tied weight may go by either."""
        spellings = [name, name.partition(".")[2]]
        is_tied = not self.model.untie_embeddings_and_output_weights
        if is_tied and name == self.family.tensors["embedding.words"]:
            spellings.append(self._head)
        if not (found := [each for each in spellings if each in self.files]):
            raise UserError(f"{self.name} lacks {name}. Check that its files belong together.")
        return found[0]

    def _tensor(self, name: str) -> Tensor:
        """Mapped, so only what is used of it is read, and held no longer than it is."""
        stored = self._stored_name(name)
        with _opened(self.files[stored]) as file:
            return file.get_tensor(stored)

    @cached_property
    def files(self) -> dict[str, Path]:
        """The file of each stored tensor."""
        folder = locate(self.name, ["model*.safetensors", INDEX], _has_weights)
        if not (paths := _weight_files(folder)):
            raise UserError(
                f"{self.name} has no {SINGLE_FILE}, and megatron3d does not unpickle .bin files. "
                "Load it in transformers, and give the folder that `save_pretrained` then writes."
            )
        files: dict[str, Path] = {}
        for path in paths:
            with _opened(path) as file:
                files |= dict.fromkeys(file.keys(), path)
        return files


def _opened(path: Path) -> safe_open:
    try:
        with path.open("rb"):  # safetensors calls any file that it may not open missing
            return safe_open(path, "pt")
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Download it again.") from None


def _weight_files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    index = read_json_object(folder / INDEX) if (folder / INDEX).exists() else {}
    return [folder / Path(name).name for name in sorted(set(index.get("weight_map", {}).values()))]


def _has_weights(folder: Path) -> bool:
    paths = _weight_files(folder)
    return bool(paths) and all(path.exists() for path in paths)
