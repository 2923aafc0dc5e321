"""SentencePiece models."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sentencepiece import SentencePieceProcessor

from megatron.config.errors import UserError
from megatron.data.files import JSON, digest
from megatron.data.tokenizer.base import Tokenizer

MODEL_FILE = "tokenizer.model"
_GIVES_ARRAYS = hasattr(SentencePieceProcessor, "encode_as_numpy")  # Version 0.2.0 gives lists.


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model. </s> ends a document, and with `add_bos` <s> starts each text."""

    kind = "sentencepiece"

    def __init__(self, path: Path, *, add_bos: bool) -> None:
        self._model = path.read_bytes()
        self._processor = SentencePieceProcessor()
        self.add_bos = add_bos
        self._threads = -1
        try:
            self._processor.LoadFromSerializedProto(self._model)
        except (RuntimeError, ValueError, OSError):
            raise UserError(
                f"{path} is not a SentencePiece model. Give the .model file, or for a "
                "tokenizer.json use --tokenizer-type HuggingFaceTokenizer."
            ) from None
        self.vocab_size = self._processor.vocab_size()
        self.eod = self._processor.eos_id()
        if self.eod < 0 or (add_bos and self._processor.bos_id() < 0):
            raise UserError(
                f"{path} has no {'</s>' if self.eod < 0 else '<s>'} token to mark documents with. "
                "Use a model that has one, such as those of `megatron train-tokenizer`."
            )

    @cached_property
    def fingerprint(self) -> str:
        return digest([self._pieces(), self.eod])

    def agrees_with(self, other: dict[str, JSON]) -> bool:
        """Also true of the tokenizer.json that an export makes of this model."""
        if super().agrees_with(other):
            return True
        vocabulary = {piece: number for number, piece in enumerate(self._pieces())}
        is_converted = other["fingerprint"] == digest([vocabulary, self.eod])
        return is_converted and not other.get("extra_ids")

    @property
    def marks(self) -> tuple[list[int], list[int]]:
        return [self._processor.bos_id()] * self.add_bos, []

    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return self._encode(texts, int)

    def _encode_arrays(self, texts: Sequence[str]) -> list[NDArray[np.integer]]:
        return self._encode(texts, "numpy") if _GIVES_ARRAYS else super()._encode_arrays(texts)

    def decode(self, ids: Sequence[int]) -> str:
        # The library drops <s> and </s>, which would hide where documents end.
        model = self._processor
        return "".join(
            "".join(map(model.id_to_piece, run)) if is_control else model.decode(list(run))
            for is_control, run in groupby(map(int, ids), model.is_control)
        )

    def use_one_thread(self) -> None:
        self._threads = 1

    def files(self) -> dict[str, bytes]:
        return {MODEL_FILE: self._model}

    def description(self) -> dict[str, JSON]:
        return super().description() | {"add_bos": self.add_bos}

    def _pieces(self) -> list[str]:
        return self._processor.id_to_piece(list(range(self.vocab_size)))

    def _encode(self, texts: Sequence[str], out_type: Any) -> list[Any]:
        return self._processor.encode(
            list(texts), out_type=out_type, add_bos=self.add_bos, num_threads=self._threads
        )
