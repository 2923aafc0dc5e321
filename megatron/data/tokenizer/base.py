"""What every tokenizer offers."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar

import numpy as np

from megatron.data.files import JSON
from megatron.data.tokenizer.long_texts import WINDOW, Ids, encode_in_windows

DESCRIPTION_VERSION = 1
GENERATION_FILE = "generation_config.json"


class Tokenizer(ABC):
    """Turns text into ids below `vocab_size`, and back. `eod` is the id that ends a document."""

    kind: ClassVar[str]
    vocab_size: int
    eod: int
    #: The entries of tokenizer_config.json, such as the chat template.
    settings: Mapping[str, JSON] = MappingProxyType({})
    #: The generation_config.json of the tokenizer's model. Checkpoints keep the two together.
    generation: Mapping[str, JSON] = MappingProxyType({})

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of what each id means, which does not depend on how the files are written."""

    @abstractmethod
    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text, encoded whole and not in windows."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        if max(map(len, texts), default=0) <= WINDOW:
            return self._encode_batch(texts)
        return [row.tolist() for row in self.encode_arrays(texts)]

    def encode_arrays(self, texts: Sequence[str]) -> list[Ids]:
        """Each text's ids as an array, which a library can fill without a Python int for each."""
        rows: list[Ids] = []
        for is_long, run in groupby(texts, lambda text: len(text) > WINDOW):
            alike = list(run)
            rows += map(self._encode_long, alike) if is_long else self._encode_arrays(alike)
        return rows

    def encode_bare(self, text: str) -> list[int]:
        """A text's ids, without those that the tokenizer puts around every text."""
        (first, last), ids = self.marks, self.encode(text)
        return ids[len(first) : len(ids) - len(last)]

    @cached_property
    def marks(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before every text, and those that it puts after."""
        both = self.encode("")
        probe = self.encode("0") if both else []
        cut = next((n for n, each in enumerate(both) if probe[n] != each), len(both))
        return both[:cut], both[cut:]

    def _encode_arrays(self, texts: Sequence[str]) -> list[Ids]:
        return [np.fromiter(ids, np.int32, len(ids)) for ids in self._encode_batch(texts)]

    def _encode_long(self, text: str) -> Ids:
        first, last = (np.array(ids, np.int32) for ids in self.marks)

        def encode(window: str) -> Ids:
            ids = self._encode_arrays([window])[0]
            return ids[len(first) : len(ids) - len(last)]

        return np.concatenate([first, encode_in_windows(encode, text), last])

    @abstractmethod
    def use_one_thread(self) -> None:
        """Encode on one thread, for a worker process whose siblings use the other cores."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The contents of the files that define the tokenizer, by name."""

    def description(self) -> dict[str, JSON]:
        return {
            "version": DESCRIPTION_VERSION,
            "kind": self.kind,
            "vocab_size": self.vocab_size,
            "eod": self.eod,
            "fingerprint": self.fingerprint,
        }

    def agrees_with(self, other: dict[str, JSON]) -> bool:
        """Whether it can read the ids of the tokenizer that `other` describes.

        NullTokenizer gives ids no meaning, so it agrees with any of its size and end token.
        """
        same_shape = (other["vocab_size"], other["eod"]) == (self.vocab_size, self.eod)
        is_null = "null" in (self.kind, other["kind"])
        return other["fingerprint"] == self.fingerprint or (same_shape and is_null)

    def save(self, folder: Path) -> dict[str, JSON]:
        """Write its files, and return the description that `load_saved_tokenizer` takes."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            (folder / name).write_bytes(content)
        if self.generation:
            (folder / GENERATION_FILE).write_text(json.dumps(dict(self.generation)))
        return self.description()
