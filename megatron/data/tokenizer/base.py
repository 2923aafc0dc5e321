"""What every tokenizer offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from megatron.data.files import JSON

DESCRIPTION_VERSION = 1


class Tokenizer(ABC):
    """Turns text into ids below `vocab_size`, and back. `eod` is the id that ends a document."""

    kind: ClassVar[str]
    vocab_size: int
    eod: int
    #: What transformers keeps beside a definition, such as a chat template.
    settings: Mapping[str, JSON] = MappingProxyType({})

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Equal for two tokenizers whose ids mean the same, however their files are written."""

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_joined(self, texts: Sequence[str]) -> tuple[NDArray[np.integer], list[int]]:
        """All the texts' ids back to back, and how many each has."""
        batch = self.encode_batch(texts)
        lengths = list(map(len, batch))
        return np.fromiter(chain.from_iterable(batch), np.int32, sum(lengths)), lengths

    @abstractmethod
    def use_one_thread(self) -> None:
        """For a worker process, whose siblings use the other cores."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The contents of the files that define it, by name."""

    def description(self) -> dict[str, JSON]:
        return {
            "version": DESCRIPTION_VERSION,
            "kind": self.kind,
            "vocab_size": self.vocab_size,
            "eod": self.eod,
            "fingerprint": self.fingerprint,
        }

    def agrees_with(self, other: dict[str, JSON]) -> bool:
        """NullTokenizer gives ids no meaning, so it agrees with any of its size and end token."""
        same_shape = (other["vocab_size"], other["eod"]) == (self.vocab_size, self.eod)
        is_null = "null" in (self.kind, other["kind"])
        return other["fingerprint"] == self.fingerprint or (same_shape and is_null)

    def save(self, folder: Path) -> dict[str, JSON]:
        """Write its files, and return the description that `load_saved_tokenizer` takes."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self.files().items():
            (folder / name).write_bytes(content)
        return self.description()
