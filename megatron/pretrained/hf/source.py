"""A folder that transformers' `save_pretrained` wrote, on disk or on the Hub."""

import re
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from megatron.config.errors import UserError
from megatron.data.files import read_json_object
from megatron.data.hub import pinned
from megatron.data.tokenizer import Tokenizer
from megatron.data.tokenizer.base import GENERATION_FILE
from megatron.data.tokenizer.huggingface import HuggingFaceTokenizer
from megatron.data.tokenizer.pretrained import locate_tokenizer
from megatron.model.gpt import gpt
from megatron.model.sketch import weight_shapes
from megatron.parallel.boxes import Box, Shape
from megatron.pretrained.foreign.lazy import Lazy
from megatron.pretrained.hf.families import FAMILIES
from megatron.pretrained.hf.family import SCORE
from megatron.pretrained.hf.generation_config import read_generation
from megatron.pretrained.hf.multimodal import TEXT_DEFAULTS, text_config, text_tensors
from megatron.pretrained.hf.settings import Entries
from megatron.pretrained.hf.stored_forms import dequantized, fp8_block, unstacked, without_layers
from megatron.pretrained.hf.tensors import Counterpart
from megatron.pretrained.hf.tokenizer_files import DESCRIPTION, read_tokenizer
from megatron.pretrained.hf.weight_files import stored_tensors
from megatron.pretrained.reader import Pretrained

CONFIG = "config.json"
_ROWS_COMPARED = 1024
#: Tables that older versions stored among the weights.
_BUFFERS = re.compile(r".*\.(attn|attention)\.(bias|masked_bias)|.*\.inv_freq")


class HuggingFaceModel(Pretrained):
    """A model in transformers' files. Its weights are fetched only when they are asked for."""

    def __init__(self, name: str) -> None:
        self._folder = locate_tokenizer(name, [CONFIG, GENERATION_FILE], [DESCRIPTION])
        # The weights are fetched later, when a branch may have moved.
        self.name = pinned(name, self._folder)
        if not self._folder.exists():
            raise UserError(f"{name} does not exist. Check the path.")
        if not (self._folder / CONFIG).is_file():
            raise UserError(
                f"{name} is no Hugging Face folder, since it has no {CONFIG}. Check the path. A "
                "checkpoint of ours needs no --from-hf."
            )
        config = read_json_object(self._folder / CONFIG)
        self.is_multimodal = str(config.get("model_type")) in TEXT_DEFAULTS
        if self.is_multimodal and isinstance(config.get("text_config"), dict):
            config = text_config(config)
            self.notices = (f"Of {name}, only the language model is read, without the vision.",)
        if (kind := str(config.get("model_type"))) not in FAMILIES:
            raise UserError(f"{name} is of the type {kind}. Use one of {', '.join(FAMILIES)}.")
        self._fp8_block = fp8_block(config, name)
        self.family, self.model_type = FAMILIES[kind], kind
        try:
            self.model = self.family.read_config(config)
            extra = self.family.extra_layers.read(config) if self.family.extra_layers else 0
            self._skipped = range(self.model.num_layers, self.model.num_layers + extra)
        except (UserError, TypeError, ArithmeticError) as error:
            raise UserError(f"cannot use {name}: {str(error).rstrip('.')}.") from None
        self.notices += tuple(self._departures(config))
        self.generation = read_generation(self._folder, config, self.model.vocab_rows(0))
        self._assembled: tuple[str, Tensor] | None = None

    def _departures(self, config: Entries) -> Iterator[str]:
        if self._fp8_block:
            yield f"The FP8 weights of {self.name} are read times their scales, in float32."
        if self._skipped:
            yield f"Any layers of {self.name} for multi-token prediction are left out."
        if self.model.experts and config.get("output_router_logits"):
            yield (
                f"{self.name} sets output_router_logits, so transformers would train it with a "
                "balancing loss. Here that takes --moe-aux-loss-coeff."
            )

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        shapes = weight_shapes(gpt(self.model, vocab_size=1), self.model)
        if "score.weight" in self.files:
            shapes.pop("head.words", None)
            shapes[SCORE] = 1, self.model.word_size
        left = {name for name in self.files if not _BUFFERS.fullmatch(name)} - {self._head}
        for ours, shape in (shapes | self.buffers).items():
            for theirs, expected in self._counterpart(ours).shapes(shape).items():
                left.discard(self._stored_name(theirs))
                if (found := self._tensor(theirs).shape) != expected:
                    raise UserError(
                        f"{theirs} is {found} in {self.name}, but its {CONFIG} makes it "
                        f"{expected}. Check that the files belong together."
                    )
            for theirs, dtype in self._dtypes(ours).items():
                if not dtype.is_floating_point or dtype.itemsize == 1:
                    raise UserError(
                        f"{theirs} is {dtype} without scales, so {self.name} is quantized. Use "
                        "the model that it was made from."
                    )
        if "head.words" not in shapes and self._head in self.files and SCORE not in shapes:
            tables = self.family.tensors["embedding.words"], self._head
            if not torch.equal(*(_first_rows(self._tensor(n), _ROWS_COMPARED) for n in tables)):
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
        dtypes = {each for ours in self.shapes for each in self._dtypes(ours).values()}
        is_narrow = dtypes in ({torch.bfloat16}, {torch.float16})
        return str(dtypes.pop()).removeprefix("torch.") if is_narrow else "float32"

    def tokenizer(self) -> Tokenizer | None:
        if tokenizer := read_tokenizer(self._folder):
            tokenizer.generation = self.generation
        if isinstance(tokenizer, HuggingFaceTokenizer):
            return tokenizer.fitted(self.model.vocab_rows(0))
        return tokenizer

    def read(self, name: str, box: Box) -> Tensor:
        assert name in self.shapes or name in self.buffers
        if not (counterpart := self._counterpart(name)).is_stack:
            return self._read(counterpart, box)
        (first, *offset), (count, *shape) = box
        experts = map(counterpart.expert, range(first, first + count))
        return torch.stack([self._read(each, Box((*offset,), (*shape,))) for each in experts])

    def _read(self, counterpart: Counterpart, box: Box) -> Tensor:
        names, form, order = counterpart
        if counterpart.is_same:
            return self._tensor(names[0]).read(box)
        if self._assembled is None or self._assembled[0] != names[0]:
            self._assembled = None
            self._assembled = names[0], form.ours([self._tensor(n).whole() for n in names], order)
        values = self._assembled[1]
        return values[box.within(Box.whole(tuple(values.shape)))]

    def _dtypes(self, name: str) -> dict[str, torch.dtype]:
        """The first expert stands for all, since every rank asks."""
        names = self._counterpart(name).expert(0).names
        return {each: _first_rows(self._tensor(each), 1).dtype for each in names}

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

    def _tensor(self, name: str) -> Lazy:
        return self.files[self._stored_name(name)]

    @cached_property
    def files(self) -> dict[str, Lazy]:
        """The stored tensors, by their usual names in the files."""
        tensors = stored_tensors(self.name)
        tensors = text_tensors(tensors) if self.is_multimodal else tensors
        tensors = without_layers(tensors, self._skipped)
        tensors = dequantized(tensors, self._fp8_block) if self._fp8_block else tensors
        return unstacked(tensors, self.family)


def _first_rows(tensor: Lazy, count: int) -> Tensor:
    rows, *others = tensor.shape
    return tensor.read(Box.whole((min(count, rows), *others)))
