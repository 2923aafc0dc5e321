"""Which tokenizer to use, and where its files are."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron.config.errors import UserError
from megatron.config.fields import Config, flag, flag_name

TokenizerType = Literal[
    "GPT2BPETokenizer",
    "GPTSentencePieceTokenizer",
    "Llama2Tokenizer",
    "HuggingFaceTokenizer",
    "PretrainedFromHF",
    "NullTokenizer",
]

_NEEDS: dict[TokenizerType, tuple[str, ...]] = {
    "GPT2BPETokenizer": ("vocab_file", "merge_file"),
    "GPTSentencePieceTokenizer": ("tokenizer_model",),
    "Llama2Tokenizer": ("tokenizer_model",),
    "HuggingFaceTokenizer": ("tokenizer_model",),
    "PretrainedFromHF": ("tokenizer_name_or_path",),
    "NullTokenizer": ("vocab_size",),
}
_FILES = ("vocab_file", "merge_file", "tokenizer_model", "tokenizer_name_or_path")


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig(Config):
    """Tokenizer."""

    tokenizer_type: TokenizerType | None = flag(
        "The kind of tokenizer. Unset: the one that the other tokenizer flags imply.", None
    )
    vocab_file: Path | None = flag("GPT-2's vocab.json.", None, aliases=("--vocab",))
    merge_file: Path | None = flag("GPT-2's merges.txt.", None)
    tokenizer_model: str | None = flag(
        "A SentencePiece model, or a Hugging Face folder or Hub name.", None, metavar="PATH"
    )
    tokenizer_name_or_path: str | None = flag(
        "Folder or Hub name of a PretrainedFromHF tokenizer.", None, metavar="PATH"
    )
    vocab_size: int | None = flag(
        "NullTokenizer's ids; the last ends a document.", None, at_least=2, below=2**31
    )
    vocab_extra_ids: int = flag(
        "Add this many <extra_id_N> tokens to a Hugging Face tokenizer.",
        0,
        at_least=0,
        at_most=100_000,
    )
    chat_template: str | None = flag(
        "Use this chat template: a Jinja file, or another model's, by its folder or Hub name. Its "
        "special tokens are added to the tokenizer and the embedding.",
        None,
        metavar="FILE_OR_MODEL",
    )

    def __post_init__(self) -> None:
        if str(self.tokenizer_type).lower().startswith("bert"):
            raise UserError(
                f"--tokenizer-type {self.tokenizer_type} is not supported: BERT's tokenizers have "
                f"no end-of-document token. Use one of {', '.join(_NEEDS)}."
            )
        super().__post_init__()

    def check(self) -> None:
        if (template := self.chat_template) is None:
            return
        if not template.strip():
            raise UserError("--chat-template is empty. Is a variable in your script unset?")
        if "{{" in template or "{%" in template:
            raise UserError("--chat-template takes a template's file, not its text. Save it.")

    @property
    def chosen_type(self) -> TokenizerType:
        if self.tokenizer_type:
            return self.tokenizer_type
        match [name for name in _FILES if self.is_set(name)]:
            case [] if self.is_set("vocab_size"):
                return "NullTokenizer"
            case ["tokenizer_model"] if str(self.tokenizer_model).endswith(".model"):
                return "GPTSentencePieceTokenizer"
            case ["tokenizer_model"]:
                return "HuggingFaceTokenizer"
            case ["tokenizer_name_or_path"]:
                return "PretrainedFromHF"
        return "GPT2BPETokenizer"

    def require_inputs(self) -> None:
        """Refuse a type that lacks the flags it reads. Only those who load it need them."""
        missing = [flag_name(name) for name in _NEEDS[self.chosen_type] if not self.is_set(name)]
        if missing:
            raise UserError(
                f"{self.chosen_type} needs {' and '.join(missing)}. Add what is missing, or choose "
                "another --tokenizer-type (GPTSentencePieceTokenizer for a .model file, "
                "NullTokenizer with --vocab-size for ready-made ids)."
            )

    def unused_flags(self) -> list[str]:
        """The flags that are set but that the chosen type does not read."""
        read = {"tokenizer_type", "chat_template", *_NEEDS[self.chosen_type]}
        if self.chosen_type in ("HuggingFaceTokenizer", "PretrainedFromHF"):
            read.add("vocab_extra_ids")
        return self.set_flags(*(name for name, _ in self.flags() if name not in read))
