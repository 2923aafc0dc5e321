"""GPT-2's byte-level BPE, from vocab.json and merges.txt."""

from pathlib import Path

from megatron.config.errors import UserError
from megatron.data.files import JSON, read_json_object

END_OF_TEXT = "<|endoftext|>"
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": True,
}


def read_definition(vocab_file: Path, merge_file: Path) -> dict[str, JSON]:
    """The tokenizer.json of the two files. As in Megatron, no text is read as a special token."""
    vocabulary = read_json_object(vocab_file)
    if not all(type(value) is int and 0 <= value < 2**31 for value in vocabulary.values()):
        raise UserError(f"{vocab_file} must map each token to an id. Give GPT-2's vocab.json.")
    # A byte that the vocabulary lacks becomes id 0. Without this it would vanish.
    unknown = next((token for token, number in vocabulary.items() if number == 0), None)
    merges = _merges(merge_file, vocabulary)
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": _BYTE_LEVEL,
        "post_processor": None,
        "decoder": _BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "unk_token": unknown},
    }


def _merges(path: Path, vocabulary: dict[str, int]) -> list[list[str]]:
    merges = []
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    for number, line in enumerate(lines, 1):
        pair = line.split()
        if not pair or pair[0] == "#version:":
            continue
        if len(pair) != 2 or not all(token in vocabulary for token in (*pair, "".join(pair))):
            raise UserError(
                f"{path}:{number}: {line[:40]!r} does not merge two tokens of the vocabulary into "
                "a third. Give the UTF-8 merges.txt that belongs to the vocab.json."
            )
        merges.append(pair)
    if not merges and any(len(token) == 2 for token in vocabulary):
        raise UserError(f"{path} is empty. Give the merges.txt that belongs to the vocab.json.")
    return merges
