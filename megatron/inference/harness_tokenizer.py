"""The tokenizer that lm-evaluation-harness would load from a model's export."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from megatron.config.errors import UserError
from megatron.data.tokenizer import NullTokenizer, Tokenizer
from megatron.pretrained.hf.exported_tokenizer import with_trained_format
from megatron.pretrained.hf.tokenizer_files import write_tokenizer


def harness_tokenizer(tokenizer: Tokenizer, chats: bool) -> Any:
    if isinstance(tokenizer, NullTokenizer):
        if chats:
            raise UserError("--chat needs a tokenizer of text, but this model's text is ids.")
        return _Ids(tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(folder), tokenizer, with_trained_format(tokenizer) if chats else None)
        return AutoTokenizer.from_pretrained(folder)


class _Ids:
    """A NullTokenizer, with as much of transformers' interface as the harness's model uses."""

    bos_token_id = None

    def __init__(self, tokenizer: NullTokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._tokenizer.encode(text)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        kept = (each for each in ids if not skip_special_tokens or each != self._tokenizer.eod)
        return "".join(f" {each}" for each in kept)
