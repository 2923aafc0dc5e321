import json

import huggingface_hub
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from megatron.config.errors import UserError
from megatron.config.tokenizer import TokenizerConfig
from megatron.data.tokenizer import load_saved_tokenizer, load_tokenizer
from tests.data.helpers import END_OF_TEXT, real_text, write_gpt2

TEXT = "the Café\n  中文"


def gpt2(vocabulary, merges):
    return load_tokenizer(TokenizerConfig(vocab_file=vocabulary, merge_file=merges))


def from_model(kind, path, **flags):
    return load_tokenizer(TokenizerConfig(tokenizer_type=kind, tokenizer_model=str(path), **flags))


def pretrained(folder, **flags):
    return from_model("HuggingFaceTokenizer", folder, **flags)


def write_pretrained(folder, settings=None, **definition):
    """`write_gpt2`'s tokenizer as transformers saves it."""
    original = json.loads(gpt2(*write_gpt2(folder)).files()["tokenizer.json"])
    (folder / "tokenizer.json").write_text(json.dumps(original | definition))
    settings = {"eos_token": "<|endoftext|>"} if settings is None else settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_sentencepiece(path, **options):
    with path.open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter(real_text()[:100]),
            model_writer=file,
            model_type="bpe",
            vocab_size=200,
            minloglevel=2,
            **options,
        )
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_sentencepiece(tmp_path_factory.mktemp("sentencepiece") / "small.model")


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return gpt2(*write_gpt2(tmp_path_factory.mktemp("gpt2")))


@pytest.fixture(params=["gpt2", "pretrained", "sentencepiece", "llama", "null"])
def tokenizer(request, byte_level, model, tmp_path):
    return {
        "gpt2": lambda: byte_level,
        "pretrained": lambda: pretrained(write_pretrained(tmp_path), vocab_extra_ids=2),
        "sentencepiece": lambda: from_model("GPTSentencePieceTokenizer", model),
        "llama": lambda: from_model("Llama2Tokenizer", model),
        "null": lambda: load_tokenizer(TokenizerConfig(vocab_size=50)),
    }[request.param]()


def test_saved_tokenizer_is_the_same(tokenizer, tmp_path):
    description = json.loads(json.dumps(tokenizer.save(tmp_path / "saved")))
    again = load_saved_tokenizer(tmp_path / "saved", description)
    assert again.description() == tokenizer.description()
    assert again.encode("12 3 45") == tokenizer.encode("12 3 45")


def test_arrays_hold_each_texts_ids(tokenizer):
    rows = [tokenizer.encode(text) for text in ("1 2", "", "33")]
    assert [row.tolist() for row in tokenizer.encode_arrays(["1 2", "", "33"])] == rows


def test_decoding_shows_where_documents_end(tokenizer):
    assert tokenizer.decode([tokenizer.eod]) in ("<|endoftext|>", "</s>", "49")


def test_changed_or_missing_saved_files_are_refused(model, tmp_path):
    description = from_model("Llama2Tokenizer", model).save(tmp_path)
    write_sentencepiece(tmp_path / "tokenizer.model", user_defined_symbols="<new>")
    with pytest.raises(UserError, match="changed after it was saved"):
        load_saved_tokenizer(tmp_path, description)
    with pytest.raises(UserError, match="Restore the tokenizer's files"):
        load_saved_tokenizer(tmp_path / "absent", description)


def test_gpt2_merges_within_words_and_reads_no_special_tokens(byte_level):
    assert (byte_level.vocab_size, byte_level.eod) == (259, END_OF_TEXT)
    assert byte_level.encode("the th é") == [257, 32, 256, 32, *"é".encode()]
    assert byte_level.encode("<|endoftext|>") == list(b"<|endoftext|>")


@given(st.text())
def test_gpt2_round_trips_any_text(byte_level, text):
    assert byte_level.decode(byte_level.encode(text)) == text


def test_byte_that_the_vocabulary_lacks_does_not_vanish(tmp_path):
    vocabulary, merges = write_gpt2(tmp_path)
    ids = json.loads(vocabulary.read_text())
    vocabulary.write_text(json.dumps({token: ids[token] for token in ids if token != "z"}))
    assert gpt2(vocabulary, merges).encode("azzb") == [97, 0, 0, 98]


@pytest.mark.parametrize("merges", ["t h\nth e", "\ufeff#version: 0.2\r\nt h \r\n\r\nth e\r\n"])
def test_gpt2_files_as_people_save_them(tmp_path, byte_level, merges):
    files = write_gpt2(tmp_path)
    pretty = json.dumps(json.loads(files[0].read_text()), ensure_ascii=False, sort_keys=True)
    files[0].write_text(pretty, encoding="utf-8-sig")
    files[1].write_bytes(merges.encode())
    assert gpt2(*files).encode(TEXT) == byte_level.encode(TEXT)
    assert gpt2(*files).fingerprint == byte_level.fingerprint


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("vocab.json", "t h", "vocab.json is not UTF-8 JSON"),
        ("vocab.json", "[]", "must hold a JSON object"),
        ("vocab.json", '{"model": {}}', "must map each token to an id"),
        ("vocab.json", '{"t": 0, "h": 1, "e": 2, "th": 3, "the": 4}', "has no token <.endoftext"),
        ("merges.txt", "#version: 0.2\nt h\nq u\n", "merges.txt:3: 'q u' does not merge"),
        ("merges.txt", "", "merges.txt is empty"),
    ],
)
def test_wrong_gpt2_files(tmp_path, name, content, message):
    files = write_gpt2(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        gpt2(*files)


def test_sentencepiece_gives_the_librarys_ids_and_llama_adds_its_start(model):
    library = SentencePieceProcessor(str(model))
    plain = from_model("GPTSentencePieceTokenizer", model)
    assert (plain.vocab_size, plain.eod) == (200, library.eos_id())
    assert plain.encode(TEXT) == library.encode(TEXT)
    assert from_model("Llama2Tokenizer", model).encode(TEXT) == library.encode(TEXT)
    assert plain.decode([*plain.encode("a b"), plain.eod, *plain.encode("c")]) == "a b</s>c"


@pytest.mark.parametrize("content", [b"", b'{"model": {}}'])
def test_file_that_is_no_sentencepiece_model(tmp_path, capfd, content):
    (tmp_path / "x.model").write_bytes(content)
    with pytest.raises(UserError, match="not a SentencePiece model"):
        from_model("GPTSentencePieceTokenizer", tmp_path / "x.model")
    assert capfd.readouterr().err == ""


def test_sentencepiece_model_without_an_end_token(tmp_path):
    with pytest.raises(UserError, match="has no </s> token"):
        from_model("GPTSentencePieceTokenizer", write_sentencepiece(tmp_path / "x", eos_id=-1))


@pytest.mark.parametrize("end", ["<|endoftext|>", {"content": "<|endoftext|>"}])
def test_pretrained_reads_its_end_token_in_text(tmp_path, end):
    tokenizer = pretrained(write_pretrained(tmp_path, {"eos_token": end}))
    assert tokenizer.eod == END_OF_TEXT
    assert tokenizer.encode("the<|endoftext|>") == [257, END_OF_TEXT]


def test_pretrained_from_one_file_or_from_the_older_pair(tmp_path, byte_level):
    write_pretrained(tmp_path, {})
    (tmp_path / "config.json").write_text('{"eos_token_id": [258, 3]}')
    assert pretrained(tmp_path / "tokenizer.json").fingerprint == byte_level.fingerprint
    (tmp_path / "tokenizer.json").unlink()
    assert pretrained(tmp_path).encode(TEXT) == byte_level.encode(TEXT)


def test_added_tokens_count_and_extra_ids_keep_the_fingerprint(tmp_path):
    listed = {"259": {"content": "<pad>", "special": True}}
    write_pretrained(tmp_path, {"eos_token": "<|endoftext|>", "added_tokens_decoder": listed})
    plain, extended = pretrained(tmp_path), pretrained(tmp_path, vocab_extra_ids=2)
    assert (plain.vocab_size, extended.vocab_size) == (260, 262)
    assert extended.encode("<pad><extra_id_1>") == [259, 261]
    assert extended.fingerprint == plain.fingerprint


def test_published_truncation_does_not_cut_documents(tmp_path):
    limit = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    assert pretrained(write_pretrained(tmp_path, truncation=limit)).encode("a" * 9) == [97] * 9


def test_text_that_a_tokenizer_cannot_encode(tmp_path):
    words = {"type": "WordLevel", "vocab": {"a": 0, "</s>": 1}, "unk_token": "<absent>"}
    write_pretrained(tmp_path, {"eos_token": "</s>"}, model=words, pre_tokenizer=None, decoder=None)
    tokenizer = pretrained(tmp_path)
    with pytest.raises(UserError, match="cannot encode the text"):
        tokenizer.encode_arrays(["a", "b"])


def test_wrong_pretrained_folders(tmp_path):
    with pytest.raises(UserError, match=r"has neither tokenizer\.json nor"):
        pretrained(tmp_path)
    with pytest.raises(UserError, match="misspelt: No such file"):
        pretrained(tmp_path / "misspelt")
    with pytest.raises(UserError, match=r'Set "eos_token" in .*/tokenizer_config\.json'):
        pretrained(write_pretrained(tmp_path, {}))
    with pytest.raises(UserError, match="does not define a tokenizer"):
        pretrained(write_pretrained(tmp_path, model={"type": "Other"}))


def test_hub_name(tmp_path, monkeypatch):
    def snapshot(name, revision, allow_patterns):
        if name != "owner/model":
            raise ConnectionError
        assert "tokenizer.json" in allow_patterns
        return write_pretrained(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    assert pretrained("owner/model").eod == END_OF_TEXT
    with pytest.raises(UserError, match="Hub did not supply it"):
        pretrained("owner/other")


def test_null_tokenizer():
    tokenizer = load_tokenizer(TokenizerConfig(vocab_size=50))
    assert (tokenizer.encode(" 0 49\n7 "), tokenizer.eod) == ([0, 49, 7], 49)
    for text, message in {"3 50": "id 50", "-1 3": "id -1", "words": "only ids"}.items():
        with pytest.raises(UserError, match=message):
            tokenizer.encode(text)
