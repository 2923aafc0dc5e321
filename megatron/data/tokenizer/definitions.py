"""Builds and amends tokenizer.json, the definition that the `tokenizers` library runs."""

import base64
from collections.abc import Iterable, Mapping

from megatron.data.files import JSON

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_MATCH_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def add_tokens(definition: JSON, tokens: Mapping[int, JSON]) -> None:
    """Add tokens to a definition. Each id has a `content` and any options for matching it."""
    added = definition.setdefault("added_tokens", [])
    known = {token["content"] for token in added}
    for number, token in sorted(tokens.items()):
        if token["content"] not in known:
            options = {option: token.get(option, False) for option in _MATCH_OPTIONS}
            added.append({"id": number, "content": token["content"], **options})


def make_special(definition: JSON, tokens: Iterable[str]) -> None:
    """Mark vocabulary tokens as special, as transformers does with those that settings name."""
    match definition:
        case {"model": {"vocab": dict(ids)}}:
            named = {
                ids[each]: {"content": each, "special": True} for each in tokens if each in ids
            }
            add_tokens(definition, named)


def split_as_llama(definition: JSON, settings: Mapping[str, JSON]) -> None:
    """Prepend spaces as transformers' LlamaTokenizer does, whatever the definition says."""
    match definition:
        case {"model": {"type": "BPE", "byte_fallback": True}}:
            scheme = "always" if settings.get("legacy") else "first"
            definition["normalizer"] = None
            definition["pre_tokenizer"] = {
                "type": "Metaspace",
                "replacement": SPACE,
                "prepend_scheme": scheme if settings.get("add_prefix_space", True) else "never",
                "split": False,
            }


def from_sentencepiece(sentencepiece: bytes, add_bos: bool) -> JSON:
    """Convert a SentencePiece model. transformers' own conversion assumes Llama's settings."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(sentencepiece)
    spec, piece_types = proto.normalizer_spec, ModelProto.SentencePiece
    normalizers: list[JSON] = []
    decoders = [_replacing(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if spec.precompiled_charsmap:
        table = base64.b64encode(spec.precompiled_charsmap).decode()
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": table})
    if spec.remove_extra_whitespaces:
        normalizers.append(_replacing(r"\A +| +\z|(?<= ) +", "", "Regex"))
    if spec.add_dummy_prefix:
        normalizers.append({"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bos, control = proto.trainer_spec.bos_id, (piece_types.CONTROL, piece_types.UNKNOWN)
    # No BPE merge makes a user-defined piece, so those must be added tokens.
    is_bpe = proto.trainer_spec.model_type == proto.trainer_spec.BPE
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": each.piece, "special": each.type in control, **matching}
            for number, each in enumerate(proto.pieces)
            if each.type in control or (is_bpe and each.type == piece_types.USER_DEFINED)
        ],
        "normalizer": {"type": "Sequence", "normalizers": [*normalizers, _replacing(" ", SPACE)]},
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
