"""Any of our tokenizers as the files that `AutoTokenizer` reads, and back."""

import base64
import json
from pathlib import Path

from megatron.data.files import JSON, read_json_object
from megatron.data.tokenizer import Tokenizer, load_saved_tokenizer
from megatron.data.tokenizer.huggingface import DEFINITION_FILE, SETTINGS_FILE, HuggingFaceTokenizer
from megatron.data.tokenizer.pretrained import has_definition, read_pretrained
from megatron.data.tokenizer.sentencepiece import MODEL_FILE, SentencePieceTokenizer

#: Brings a tokenizer back as the kind that it was, so that its datasets still fit.
_DESCRIPTION = "megatron3d_tokenizer.json"
SMALL_FILES = MODEL_FILE, _DESCRIPTION
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def read_tokenizer(folder: Path) -> Tokenizer | None:
    if (folder / _DESCRIPTION).exists():
        return load_saved_tokenizer(folder, read_json_object(folder / _DESCRIPTION))
    if has_definition(folder):
        return read_pretrained(folder)
    if (folder / MODEL_FILE).exists():
        return SentencePieceTokenizer(folder / MODEL_FILE, add_bos=True)
    return None


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    description = tokenizer.save(folder)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": tokenizer.decode([tokenizer.eod]),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if isinstance(tokenizer, HuggingFaceTokenizer):
        write_json(folder / DEFINITION_FILE, tokenizer.full_definition())
        write_json(folder / SETTINGS_FILE, {**settings, **tokenizer.settings})
        return
    write_json(folder / _DESCRIPTION, description)
    if isinstance(tokenizer, SentencePieceTokenizer):
        model = tokenizer.files()[MODEL_FILE]
        write_json(folder / DEFINITION_FILE, _definition(model, description["add_bos"]))
        write_json(folder / SETTINGS_FILE, settings)


def write_json(path: Path, value: JSON) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _definition(sentencepiece: bytes, add_bos: bool) -> JSON:
    """Our own, since transformers' conversion assumes Llama's settings."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(sentencepiece)
    spec, piece_types = proto.normalizer_spec, ModelProto.SentencePiece
    normalizers: list[JSON] = []
    decoders = [_replacing(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if spec.precompiled_charsmap:
        table = base64.b64encode(spec.precompiled_charsmap).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": table})
    if spec.remove_extra_whitespaces:
        normalizers.append(_replacing(r"\A +| +\z|(?<= ) +", "", "Regex"))
    if spec.add_dummy_prefix:
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bos = proto.trainer_spec.bos_id
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": each.piece, "special": True, **matching}
            for number, each in enumerate(proto.pieces)
            if each.type in (piece_types.CONTROL, piece_types.UNKNOWN)
        ],
        "normalizer": {"type": "Sequence", "normalizers": [*normalizers, _replacing(" ", _SPACE)]},
        "model": _model(proto),
        "post_processor": _starting_with(proto.pieces[bos].piece, bos) if add_bos else None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _model(proto: JSON) -> JSON:
    trainer, pieces = proto.trainer_spec, proto.pieces
    common = {"byte_fallback": trainer.byte_fallback}
    if trainer.model_type == trainer.UNIGRAM:
        scores = [[each.piece, each.score] for each in pieces]
        return {"type": "Unigram", "vocab": scores, "unk_id": trainer.unk_id, **common}
    ids = {each.piece: number for number, each in enumerate(pieces)}
    # SentencePiece joins any two neighbours that make a piece, the best scored first.
    best_first = sorted((p for p in pieces if p.type == p.NORMAL), key=lambda each: -each.score)
    cuts = ((p.piece[:at], p.piece[at:]) for p in best_first for at in range(1, len(p.piece)))
    merges = [[left, right] for left, right in cuts if left in ids and right in ids]
    unknown = {"unk_token": pieces[trainer.unk_id].piece, "fuse_unk": True}
    return {"type": "BPE", "vocab": ids, "merges": merges, **unknown, **common}


def _replacing(pattern: str, content: str, kind: str = "String") -> JSON:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _starting_with(token: str, number: int) -> JSON:
    first, second = (
        [{"SpecialToken": {"id": token, "type_id": n}}, {"Sequence": {"id": text, "type_id": n}}]
        for n, text in enumerate("AB")
    )
    return {
        "type": "TemplateProcessing",
        "single": first,
        "pair": first + second,
        "special_tokens": {token: {"id": token, "ids": [number], "tokens": [token]}},
    }
