"""The tokenizer for data that is already ids."""

from collections.abc import Sequence

from megatron.config.errors import UserError
from megatron.data.files import digest
from megatron.data.tokenizer.base import Tokenizer


class NullTokenizer(Tokenizer):
    """A tokenizer whose text is ids with spaces between them. The last id ends a document."""

    kind = "null"

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.eod = vocab_size - 1

    @property
    def fingerprint(self) -> str:
        return digest([self.kind, self.vocab_size])

    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._parse(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def use_one_thread(self) -> None:
        """Nothing to do: it starts no threads."""

    def files(self) -> dict[str, bytes]:
        return {}

    def _parse(self, text: str) -> list[int]:
        try:
            ids = list(map(int, text.split()))
        except ValueError:
            raise UserError('NullTokenizer reads only ids with spaces, such as "5 17 2"') from None
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            stray = min(ids) if min(ids) < 0 else max(ids)
            raise UserError(f"id {stray} is outside --vocab-size {self.vocab_size}")
        return ids
