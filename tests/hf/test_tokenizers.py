"""An export carries its tokenizer to transformers, and back."""

import inspect
import io
import textwrap

import pytest
from sentencepiece import SentencePieceTrainer

from megatron.config.tokenizer import TokenizerConfig
from megatron.data.tokenizer import load_tokenizer
from megatron.pretrained.hf.tokenizer_files import read_tokenizer, write_tokenizer
from tests.data.helpers import write_gpt2
from tests.hf.models import transformers

TEXTS = ["def wrap(self,  text):\n    return 12", "  Ünïcode ✓ line ", "width", ""]
AS_WE_TRAIN = {
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "add_dummy_prefix": False,
    "allow_whitespace_only_pieces": True,
}


def check(config, folder):
    ours = load_tokenizer(config)
    write_tokenizer(folder, ours)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert (theirs.eos_token_id, len(theirs)) == (ours.eod, ours.vocab_size)
    for text in TEXTS:
        ids = ours.encode(text)
        assert theirs(text).input_ids == ids, text
        plain = ids[len(ours.encode("")) :]
        assert theirs.decode(plain) == ours.decode(plain)
    assert read_tokenizer(folder).fingerprint == ours.fingerprint


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("GPTSentencePieceTokenizer", {"model_type": "bpe", **AS_WE_TRAIN}),
        ("Llama2Tokenizer", {"model_type": "bpe", **AS_WE_TRAIN, "add_dummy_prefix": True}),
        ("GPTSentencePieceTokenizer", {"model_type": "unigram"}),
    ],
    ids=["ours", "Llama's", "SentencePiece's defaults"],
)
def test_sentencepiece(kind, options, tmp_path):
    lines, model = inspect.getsource(textwrap).splitlines(), io.BytesIO()
    sizes = {"vocab_size": 600, "byte_fallback": True, "minloglevel": 2}
    SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **sizes | options)
    (tmp_path / "t.model").write_bytes(model.getvalue())
    check(
        TokenizerConfig(tokenizer_type=kind, tokenizer_model=f"{tmp_path}/t.model"), tmp_path / "hf"
    )


def test_gpt2(tmp_path):
    write_gpt2(tmp_path)
    files = {"vocab_file": tmp_path / "vocab.json", "merge_file": tmp_path / "merges.txt"}
    check(TokenizerConfig(**files), tmp_path / "hf")
