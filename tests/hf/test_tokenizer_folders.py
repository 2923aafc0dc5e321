"""A folder gives the ids, the template and the special tokens that transformers reads in it."""

import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError

from megatron.config.errors import UserError
from megatron.config.tokenizer import TokenizerConfig
from megatron.data.corpus import require_tokenizer
from megatron.data.indexed import IndexedDataset
from megatron.data.tokenizer import load_saved_tokenizer, load_tokenizer
from megatron.data.tokenizer.pretrained import load_pretrained
from megatron.data.tokenizer.sentencepiece import SentencePieceTokenizer
from megatron.pretrained.hf.tokenizer_files import read_tokenizer, write_tokenizer
from tests.data.helpers import END_OF_TEXT, write_gpt2
from tests.hf.chat_models import CHATML, SIZE, run, scratch, sentencepiece, tokenizer_of

TEXTS = ["the text", " wrap  12345\n", "<|im_end|>\nwidth</s>the<s> end<|endoftext|>", ""]


def assert_as_transformers(folder):
    ours, theirs = read_tokenizer(folder), tokenizer_of(folder)
    assert [ours.encode(text) for text in TEXTS] == [theirs(text).input_ids for text in TEXTS]
    assert (ours.eod, ours.vocab_size) == (theirs.eos_token_id, len(theirs))
    assert ours.settings == theirs.special_tokens_map | {"chat_template": theirs.chat_template}
    return ours


def write_settings(folder, new_id, **settings):
    added = {new_id: {"content": "<|im_end|>", "special": True, "normalized": False}}
    settings |= {"added_tokens_decoder": added, "eos_token": "<|im_end|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("add_bos", [True, False])
def test_a_folder_with_only_a_sentencepiece_model(add_bos, tmp_path):
    shutil.copy(sentencepiece(), tmp_path)
    write_settings(tmp_path, SIZE, tokenizer_class="LlamaTokenizer", add_bos_token=add_bos)
    assert assert_as_transformers(tmp_path).eod == SIZE


def test_a_folder_with_only_a_vocabulary_and_merges(tmp_path):
    write_gpt2(tmp_path)
    write_settings(tmp_path, END_OF_TEXT + 1, tokenizer_class="GPT2Tokenizer", add_bos_token=True)
    assert assert_as_transformers(tmp_path).encode("") == [END_OF_TEXT]


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llamas_class_decides_where_spaces_go(options, tmp_path):
    write_tokenizer(tmp_path, SentencePieceTokenizer(sentencepiece(), add_bos=True))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": CHATML, **names, **options}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert_as_transformers(tmp_path)


def test_what_is_added_to_our_own_export_counts(tmp_path):
    original = SentencePieceTokenizer(sentencepiece(), add_bos=True)
    write_tokenizer(tmp_path, original)
    assert read_tokenizer(tmp_path).description() == original.description()
    (tmp_path / "chat_template.jinja").write_text(CHATML)
    assert_as_transformers(tmp_path)
    theirs = tokenizer_of(tmp_path)
    theirs.add_special_tokens({"pad_token": "<|im_end|>"})
    theirs.save_pretrained(tmp_path)
    grown = assert_as_transformers(tmp_path)
    assert grown.vocab_size == SIZE + 1
    assert grown.agrees_with(original.description())  # so its datasets still fit
    other = SentencePieceTokenizer(sentencepiece(dummy_prefix=False), add_bos=True)
    assert not grown.agrees_with(other.description())


def test_data_that_an_export_tokenized_fits_its_sentencepiece_model(tmp_path):
    original = SentencePieceTokenizer(sentencepiece(), add_bos=False)
    write_tokenizer(folder := tmp_path / "export", original)
    (tmp_path / "text.jsonl").write_text('{"text": "wrap the line"}')
    flags = "--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", folder
    run("preprocess", "--input", tmp_path / "text.jsonl", "--output-prefix", tmp_path / "a", *flags)
    dataset = IndexedDataset(tmp_path / "a_text_document")
    assert dataset.tokens.tolist() == original.encode("wrap the line")
    require_tokenizer(dataset, read_tokenizer(folder))
    other = SentencePieceTokenizer(sentencepiece(dummy_prefix=False), add_bos=False)
    with pytest.raises(UserError, match="was made with another tokenizer"):
        require_tokenizer(dataset, other)
    assert not original.agrees_with(load_pretrained(str(folder), extra_ids=2).description())


def test_named_templates_and_named_tokens(tmp_path):
    write_tokenizer(tmp_path, SentencePieceTokenizer(sentencepiece(), add_bos=True))
    theirs = tokenizer_of(tmp_path)
    theirs.chat_template = {"default": CHATML, "tool_use": f"tools {CHATML}"}
    theirs.add_special_tokens({"sep_token": "<sep>"})
    theirs.save_pretrained(tmp_path)
    write_tokenizer(tmp_path / "again", read_tokenizer(tmp_path))
    again = tokenizer_of(tmp_path / "again")
    assert again.chat_template == theirs.chat_template
    assert again.special_tokens_map == theirs.special_tokens_map


@pytest.fixture
def snapshot(tmp_path):
    """A Hub cache that has a model's config.json and tokenizer.json, and nothing else."""
    write_tokenizer(tmp_path / "hub", SentencePieceTokenizer(sentencepiece(), add_bos=True))
    (tmp_path / "hub/chat_template.jinja").write_text(CHATML)
    folder = tmp_path / "models--owner--model/snapshots/commit"
    folder.mkdir(parents=True)
    shutil.copy(tmp_path / "hub/tokenizer.json", folder)
    (folder / "config.json").write_text('{"eos_token_id": 2}')
    return folder


def test_a_partial_cache_is_completed_once(snapshot, tmp_path, monkeypatch):
    downloads = []

    def download(name, revision, allow_patterns, local_files_only=False):
        if not local_files_only:
            downloads.append(name)
            for file in (each for glob in allow_patterns for each in tmp_path.glob(f"hub/{glob}")):
                shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for _ in range(2):
        assert load_pretrained("owner/model").settings["chat_template"] == CHATML
    assert downloads == ["owner/model"]


def test_a_partial_cache_is_refused_without_the_hub(snapshot, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: snapshot)
    with pytest.raises(UserError, match=r"lacks tokenizer_config\.json"):
        load_pretrained("owner/model")


def test_a_gated_model_says_how_to_get_it(monkeypatch):
    def download(*_, **__):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(UserError, match=r"owner/model is gated.*hf auth login"):
        load_pretrained("owner/model")


@pytest.mark.parametrize("dummy_prefix", [True, False])
def test_a_sentencepiece_model_reaches_the_export(dummy_prefix):
    """llama.cpp's converter reads it and the settings beside it, in place of tokenizer.json."""
    model = sentencepiece(dummy_prefix)
    (template := scratch() / "chat.jinja").write_text(CHATML)
    shutil.copy(model, source := scratch())
    write_settings(source, SIZE, tokenizer_class="LlamaTokenizer", add_prefix_space=dummy_prefix)
    chat = load_tokenizer(TokenizerConfig(tokenizer_model=str(source), chat_template=str(template)))
    description = chat.save(saved := scratch())
    write_tokenizer(folder := scratch(), load_saved_tokenizer(saved, description))
    assert (folder / "tokenizer.model").read_bytes() == model.read_bytes()
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    assert settings["added_tokens_decoder"][str(SIZE + 1)]["content"] == "<|im_start|>"
    assert (settings["add_prefix_space"], settings["add_bos_token"]) == (dummy_prefix, False)
    assert assert_as_transformers(folder).encode(TEXTS[2]) == chat.encode(TEXTS[2])


@pytest.mark.parametrize("is_a_model", [True, False])
def test_a_stray_sentencepiece_model_does_not(is_a_model, tmp_path):
    vocabulary, merges = write_gpt2(tmp_path)
    tokenizer = load_tokenizer(TokenizerConfig(vocab_file=vocabulary, merge_file=merges))
    write_tokenizer(source := tmp_path / "source", tokenizer)
    (source / "tokenizer.model").write_bytes(sentencepiece().read_bytes() if is_a_model else b"no")
    write_tokenizer(tmp_path / "export", read_tokenizer(source))
    assert not (tmp_path / "export/tokenizer.model").exists()
