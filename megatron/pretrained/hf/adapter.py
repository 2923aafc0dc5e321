"""Writes a LoRA checkpoint as an adapter that PEFT loads onto the model that it started from.

An adapter of a fused matrix becomes one for each part. They share A, and each has its rows of B.
Every other weight is compared with the base model's, and is stored whole if it differs.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from megatron.checkpoint.tensor_file import write_tensors
from megatron.config.changes import changed_flags
from megatron.config.errors import UserError
from megatron.config.plural import first_few
from megatron.data.files import JSON
from megatron.data.hub import is_local, split_name
from megatron.data.outputs import publish_folder
from megatron.parallel.boxes import Box, Shape
from megatron.pretrained.hf.export import ADAPTER_CONFIG, TOKENIZER_FILES, Exported
from megatron.pretrained.hf.family import SCORE
from megatron.pretrained.hf.source import CONFIG, HuggingFaceModel
from megatron.pretrained.hf.tensors import Transposed
from megatron.pretrained.hf.tokenizer_files import write_json
from megatron.pretrained.inheritance import open_pretrained
from megatron.pretrained.reader import OwnCheckpoint, Pretrained, require_own_layers

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_WORDS, _HEAD, _LM_HEAD = "embedding.words", "head.words", "lm_head.weight"
#: These flags may differ from the base model's, since they leave its function as it is.
_FREE = "attention_dropout", "hidden_dropout", "max_position_embeddings", "model_vocab_size"
_NARROW = {"bf16": torch.bfloat16, "fp16": torch.float16}
_INSTEAD = "Export the merged model with --to-hf."


class Adapter:
    """What a LoRA checkpoint adds to its base model, which is the run's own unless it is named."""

    def __init__(self, source: Pretrained, base: str | None) -> None:
        self._flags = source.checkpoint.manifest.run["flags"] if source.checkpoint else {}
        if not (isinstance(source, OwnCheckpoint) and self._flags.get("lora_rank")):
            raise UserError(f"{source.name} was not trained with --lora-rank. Use --to-hf.")
        require_own_layers(source.checkpoint, ())
        self.base = _open_base(source, base)
        self._source, self._exported = source, Exported(source.unmerged(), self.base.family)
        self._model = self._exported.model
        self._adapted = [_module(name) for name in self._model.shapes if name.endswith(".lora_a")]
        self._check_base()

    def write(self, folder: Path, dtype_name: str, *, overwrite: bool) -> None:
        """The folder has the tokenizer too, and appears only when it is whole."""
        if (folder / CONFIG).exists():  # transformers would add the adapter to that model.
            raise UserError(f"{folder} holds a whole model. Name another folder for the adapter.")
        dtype = getattr(torch, dtype_name)
        factors = dict(self._factors(dtype))
        shapes: dict[str, Shape] = {key: tuple(each.shape) for key, each in factors.items()}
        shapes |= {key: shape for _, theirs in self._copies for key, shape in theirs.items()}
        parts = [factors.values(), *(self._exported.values(n, dtype) for n, _ in self._copies)]
        shapes = {_PREFIX + key: shape for key, shape in shapes.items()}
        with publish_folder(
            folder, overwrite=overwrite, last=ADAPTER_CONFIG, replaces=TOKENIZER_FILES
        ) as draft:
            write_tensors(draft / _WEIGHTS, shapes, dtype, chain.from_iterable(parts))
            self._exported.write_tokenizer(draft)
            write_json(draft / ADAPTER_CONFIG, self._config())

    def notices(self) -> Iterator[str]:
        """What it holds beside adapters, and what it cannot tell PEFT to do to the base model."""
        if self._whole:
            yield f"Stored whole, since they were trained too: {first_few(self._whole)}"
        if (rows := self._model.shapes[_WORDS][0]) != self.base.shapes[_WORDS][0]:
            yield f"It has new tokens: call resize_token_embeddings({rows}) on the base model."
        if self._exported.is_reward:
            pad = self._exported.pad_token_id
            yield f"Load the base model as a classifier, with num_labels=1 and pad_token_id={pad}."

    def _check_base(self) -> None:
        base, source = self.base, self._source
        if base.is_multimodal:
            raise UserError(
                f"{base.name} is multimodal, so PEFT would name its layers otherwise. {_INSTEAD}"
            )
        changes = changed_flags(base.model.canonical(), self._model.model.canonical())
        if said := [words for flag, words in changes.items() if flag not in _FREE]:
            raise UserError(
                f"an adapter cannot carry how {source.name} departs from {base.name}: "
                f"{', '.join(said)}. {_INSTEAD}"
            )
        if any(".mlp.experts." in name for name in self._adapted):
            raise UserError(f"the adapters of experts cannot be written for PEFT. {_INSTEAD}")
        routed = (n for n in self._model.shapes if ".mlp.router." in n or ".mlp.experts." in n)
        if trained := next(filter(self._differs, routed), None):
            raise UserError(
                f"an adapter cannot carry routers or experts, but {source.name} has another "
                f"{trained} than {base.name}. {_INSTEAD}"
            )
        if other := next((n for n in self._adapted if self._differs(f"{n}.weight")), None):
            raise UserError(
                f"the adapters of {source.name} were not trained on {base.name}, which has another "
                f"{other}. Name their model in --base-model. Or {_INSTEAD.lower()}"
            )

    def _differs(self, name: str) -> bool:
        """A weight that is frozen in 16 bits is the base model's, rounded."""
        if (shape := self._model.shapes[name]) != self.base.shapes.get(name):
            return True
        types = torch.float32, *(dtype for flag, dtype in _NARROW.items() if self._flags.get(flag))
        for band in Box.whole(shape).bands():
            ours, theirs = self._model.read(name, band), self.base.read(name, band)
            if not any(torch.equal(ours, theirs.to(each).float()) for each in types):
                return True
        return False

    @cached_property
    def _whole(self) -> list[str]:
        """The weights that are stored whole. PEFT takes all of a module, and all biases or none."""
        frozen = {f"{layer}.weight" for layer in self._adapted}
        others = [name for name in self._source.shapes if name not in frozen]

        def unit(name: str) -> str:
            if _module(name) in self._adapted:
                return "biases"
            return _module(name) if name.endswith((".weight", ".bias")) else name

        trained = {unit(name) for name in others if self._differs(name)}
        return [name for name in others if unit(name) in trained]

    @property
    def _has_tied_copy(self) -> bool:
        return _WORDS in self._whole and not self._model.shapes.keys() & {_HEAD, SCORE}

    @cached_property
    def _copies(self) -> list[tuple[str, dict[str, Shape]]]:
        """Each whole weight with the tensors that PEFT loads it from. A head may have two."""
        copies = []
        for name in self._whole:
            theirs = self._exported.counterpart(name).shapes(self._model.shapes[name])
            if _module(name) in self._adapted:
                theirs = {f"{_module(key)}.base_layer.bias": shape for key, shape in theirs.items()}
            copies.append((name, theirs))
            # transformers has renamed GPT-NeoX's head, and older versions of PEFT tie no copies.
            if name == _HEAD or (name == _WORDS and self._has_tied_copy):
                heads = {self.base.family.tensors[_HEAD], _LM_HEAD} - theirs.keys()
                copies += [(name, {key: self._model.shapes[name]}) for key in sorted(heads)]
        return copies

    def _factors(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        for layer in self._adapted:
            names, form, order = self._exported.counterpart(f"{layer}.weight")
            a, b = f"{layer}.lora_a", f"{layer}.lora_b"
            # Only the rows of B are a head's channels, which the export may put in another order.
            first = self._exported.source.read(a, Box.whole(self._model.shapes[a])).to(dtype)
            second = self._model.read(b, Box.whole(self._model.shapes[b])).to(dtype)
            for name, part in zip(names, form.theirs(second, order), strict=True):
                yield f"{_module(name)}.lora_A.weight", first
                part = part.t() if isinstance(form, Transposed) else part
                yield f"{_module(name)}.lora_B.weight", part

    def _config(self) -> dict[str, JSON]:
        weights = [f"{layer}.weight" for layer in self._adapted]
        copied = dict.fromkeys(_module(key) for _, theirs in self._copies for key in theirs)
        saved = [module for module in copied if not module.endswith(".base_layer")]
        name = self.base.name
        base, commit = (str(Path(name).resolve()), None) if is_local(name) else split_name(name)
        return {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if self._exported.is_reward else "CAUSAL_LM",
            "base_model_name_or_path": base,
            "revision": commit,
            "r": self._flags["lora_rank"],
            "lora_alpha": self._flags["lora_alpha"],
            "target_modules": self._targets(weights),
            "fan_in_fan_out": isinstance(self._exported.counterpart(weights[0]).form, Transposed),
            "bias": "none" if len(saved) == len(copied) else "lora_only",
            "modules_to_save": saved or None,
            **({"ensure_weight_tying": True} if self._has_tied_copy else {}),
            "inference_mode": True,
        }

    def _targets(self, weights: list[str]) -> list[str]:
        """By the last part of their names, as is usual, unless that would match other modules."""
        modules, others = self._modules(weights), self._modules(self.base.shapes)
        ends = dict.fromkeys(each.rpartition(".")[2] for each in modules)
        matched = {each for each in others if each.rpartition(".")[2] in ends}
        return list(ends) if matched == set(modules) else modules

    def _modules(self, weights: Iterable[str]) -> list[str]:
        names = (each for weight in weights for each in self._exported.counterpart(weight).names)
        return list(dict.fromkeys(map(_module, names)))


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _first_model(source: OwnCheckpoint) -> str:
    """The model that a run started from. A checkpoint of format 1 has it only among its flags."""
    assert source.checkpoint
    run = source.checkpoint.manifest.run
    model = (run.get("identity") or {}).get("models", {}).get("pretrained_checkpoint")
    return model["name"] if model else run["flags"]["pretrained_checkpoint"]


def _open_base(source: OwnCheckpoint, named: str | None) -> HuggingFaceModel:
    """A checkpoint that `convert --from-hf` wrote stands for the model that it was made from."""
    try:
        base = open_pretrained(_first_model(source) if named is None else named)
        flags = base.checkpoint.manifest.run["flags"] if base.checkpoint else {}
        base = open_pretrained(flags["imported_from"]) if "imported_from" in flags else base
    except UserError as error:
        raise UserError(f"for the base model, {error} --base-model can name it.") from None
    if not isinstance(base, HuggingFaceModel):
        raise UserError(
            f"PEFT cannot load {base.name}, the base model of {source.name}. Export that with "
            "--to-hf, and name the folder in --base-model."
        )
    return base
