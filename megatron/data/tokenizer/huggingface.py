"""Tokenizers that the `tokenizers` library runs, each defined by a tokenizer.json."""

import copy
import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from megatron.config.errors import UserError
from megatron.data.files import JSON, digest
from megatron.data.tokenizer.base import Tokenizer
from megatron.data.tokenizer.definitions import add_tokens, from_sentencepiece
from megatron.data.tokenizer.sentencepiece import MODEL_FILE, SentencePieceTokenizer

DEFINITION_FILE, SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"
_IMAGE_PATCH = "<image_soft_token>"
# Version 1 encodes with a compiled tokenizer, hands out arrays, and sets threads by a call.
_VERSION_1 = hasattr(tokenizers, "CompiledTokenizer")


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer defined by the contents of a tokenizer.json.

    `eod` is a token or its id. `extra_ids` are added on top, and leave the fingerprint as it is.
    """

    kind = "huggingface"
    #: The tokenizer.model that it was made from, if any. llama.cpp's converter reads that.
    sentencepiece: bytes | None = None

    def __init__(
        self,
        definition: dict[str, JSON],
        origin: Path,
        *,
        eod: str | int,
        extra_ids: int = 0,
        settings: dict[str, JSON] | None = None,
    ) -> None:
        self.settings = settings or {}
        # Some published tokenizers would cut every document to a model's context length.
        self._definition = json.dumps(definition | {"truncation": None, "padding": None})
        self._extra_ids = extra_ids
        self._engine = _build_engine(self._definition, origin, extra_ids=0)
        self._vocabulary: dict[str, int] = self._engine.get_vocab()
        self.vocab_size = max(self._vocabulary.values(), default=-1) + 1
        self.eod = self._vocabulary.get(eod, -1) if isinstance(eod, str) else eod
        if not 0 <= self.eod < self.vocab_size:
            raise UserError(f"{origin} has no token {eod} to end documents with. Add it there.")
        if extra_ids:
            self._engine = _build_engine(self._definition, origin, extra_ids=extra_ids)
            self.vocab_size = max(self._engine.get_vocab().values()) + 1

    @cached_property
    def fingerprint(self) -> str:
        return digest([self._vocabulary, self.eod])

    def agrees_with(self, other: dict[str, JSON]) -> bool:
        """Also true of a tokenizer that this one grew from, or was converted from."""
        if super().agrees_with(other):
            return True
        if other["eod"] != self.eod or other.get("extra_ids"):
            return False
        older = {token: n for token, n in self._vocabulary.items() if n < other["vocab_size"]}
        if self.token_id(_IMAGE_PATCH) == other["vocab_size"]:
            older[_IMAGE_PATCH] = other["vocab_size"]
        is_list = other["kind"] == SentencePieceTokenizer.kind
        pieces = sorted(older, key=older.__getitem__) if is_list else older
        return other["fingerprint"] == digest([pieces, self.eod])

    def token_id(self, token: str) -> int | None:
        return self._vocabulary.get(token)

    def token(self, number: int) -> str:
        """An id's token, as the vocabulary spells it."""
        spellings = (token for token, each in self._vocabulary.items() if each == number)
        return next(spellings, None) or self.decode([number])

    def named_tokens(self) -> dict[str, str]:
        """The special tokens by their names in transformers, such as `eos_token`."""
        names = {k: v for k, v in self.settings.items() if k != "chat_template" and v}
        return names | {"eos_token": self.token(self.eod)}

    def amended(
        self, settings: Mapping[str, JSON], tokens: Mapping[str, bool]
    ) -> "HuggingFaceTokenizer":
        """A copy with other settings, which reads each of `tokens` as one, special if so marked."""
        definition, end = self.full_definition(), self.token(self.eod)
        ids = self._vocabulary | {t["content"]: t["id"] for t in definition.get("added_tokens", ())}
        new = (token for token in tokens if token not in ids)
        ids |= {token: number for number, token in enumerate(new, max(ids.values()) + 1)}
        marked = {**tokens, end: True}.items()
        add_tokens(definition, {ids[t]: {"content": t, "special": s} for t, s in marked})
        other = HuggingFaceTokenizer(definition, Path(), eod=self.eod, settings=dict(settings))
        other.generation, other.sentencepiece = self.generation, self.sentencepiece
        is_within = all(ids[token] < self.vocab_size for token in tokens)
        return other.fitted(self.vocab_size) if is_within else other

    def fitted(self, rows: int) -> Self:
        """The tokenizer for a model with so many embeddings.

        Gemma 3's last token stands for a patch of an image, and its models of text have no row for
        it. They read its name as text. The files and the fingerprint stay the same.
        """
        if not self.token_id(_IMAGE_PATCH) == rows == self.vocab_size - 1:
            return self
        definition, other = json.loads(self._definition), copy.copy(self)
        definition["added_tokens"] = [t for t in definition["added_tokens"] if t["id"] < rows]
        other._engine = _build_engine(json.dumps(definition), Path(), extra_ids=0)
        other.vocab_size = rows
        return other

    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._encodings(texts)]

    def _encode_arrays(self, texts: Sequence[str]) -> list[NDArray[np.integer]]:
        if not _VERSION_1:
            return super()._encode_arrays(texts)
        rows: list[Any] = [np.from_dlpack(row.ids_dlpack) for row in self._encodings(texts)]
        return rows

    def decode(self, ids: Sequence[int]) -> str:
        return self._engine.decode(list(map(int, ids)), skip_special_tokens=False)

    def use_one_thread(self) -> None:
        if _VERSION_1:
            tokenizers.set_max_threads(1)
        else:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def files(self) -> dict[str, bytes]:
        settings = {SETTINGS_FILE: json.dumps(self.settings).encode()} if self.settings else {}
        return {DEFINITION_FILE: self._definition.encode(), **settings}

    def save(self, folder: Path) -> dict[str, JSON]:
        description = super().save(folder)
        if self.sentencepiece:
            (folder / MODEL_FILE).write_bytes(self.sentencepiece)
        return description

    def with_model_from(self, folder: Path) -> Self:
        """Keeps the SentencePiece model in that folder, for an export."""
        path = folder / MODEL_FILE
        self.sentencepiece = path.read_bytes() if path.is_file() else None
        return self

    def full_definition(self) -> JSON:
        """The contents of tokenizer.json, with the extra ids added."""
        engine = tokenizers.Tokenizer.from_str(self._definition)
        engine.add_special_tokens(_extra_tokens(self._extra_ids))
        return json.loads(engine.to_str() if self._extra_ids else self._definition)

    def description(self) -> dict[str, JSON]:
        return super().description() | {"extra_ids": self._extra_ids}

    def _encodings(self, texts: Sequence[str]) -> list[Any]:
        encode = self._engine.encode_batch if _VERSION_1 else self._engine.encode_batch_fast
        try:
            return encode(list(texts))
        except Exception as error:  # A word that it does not know, if it has no token for those.
            raise UserError(f"the tokenizer cannot encode the text: {error}") from None


def as_huggingface(tokenizer: Tokenizer) -> HuggingFaceTokenizer:
    """Any tokenizer of text, as one that the `tokenizers` library runs."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer
    first, _ = tokenizer.marks
    definition = from_sentencepiece(model := tokenizer.files()[MODEL_FILE], add_bos=bool(first))
    settings = {"bos_token": tokenizer.decode(first)} if first else {}
    converted = HuggingFaceTokenizer(
        definition, Path(MODEL_FILE), eod=tokenizer.eod, settings=settings
    )
    converted.generation, converted.sentencepiece = tokenizer.generation, model
    return converted


def _extra_tokens(count: int) -> list[str]:
    return [f"<extra_id_{number}>" for number in range(count)]


def _build_engine(definition: str, origin: Path, *, extra_ids: int) -> Any:
    try:
        engine: Any = tokenizers.Tokenizer.from_str(definition)
        engine.add_special_tokens(_extra_tokens(extra_ids))
        return engine.compile() if _VERSION_1 else engine
    except Exception as error:  # Before version 1 the library raises nothing narrower.
        raise UserError(
            f"{origin} does not define a tokenizer ({error}). Check that its files belong together."
        ) from None
