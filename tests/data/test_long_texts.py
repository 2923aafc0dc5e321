"""A long text gives the ids that the libraries give for all of it at once."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.config.errors import UserError
from megatron.data.tokenizer import base, long_texts
from megatron.data.tokenizer.huggingface import as_huggingface
from megatron.data.tokenizer.sentencepiece import SentencePieceTokenizer
from tests.data.helpers import real_text, write_gpt2
from tests.data.test_tokenizer import gpt2
from tests.hf.chat_models import sentencepiece

WINDOW = 1024


@pytest.fixture(scope="module", autouse=True)
def small_windows():
    with pytest.MonkeyPatch.context() as patch:
        for module in base, long_texts:
            patch.setattr(module, "WINDOW", WINDOW)
        patch.setattr(long_texts, "_OVERLAP", 256)
        patch.setattr(long_texts, "_SHIFTS", 32)
        patch.setattr(long_texts, "_WIDEST_WINDOW", 16 * WINDOW)
        yield


@pytest.fixture(scope="module", params=["GPT-2", "SentencePiece", "converted"])
def tokenizer(request, tmp_path_factory):
    if request.param == "GPT-2":
        return gpt2(*write_gpt2(tmp_path_factory.mktemp("gpt2")))
    llama = SentencePieceTokenizer(sentencepiece(), add_bos=True)
    return llama if request.param == "SentencePiece" else as_huggingface(llama)


_RUNS = st.tuples(st.sampled_from([" ", "-", "\n", "th", "中文", "</s>", "7"]), st.integers(1, 900))
_PROSE = st.integers(0, 60).map(lambda n: "\n".join(real_text()[n : n + 8]))


@settings(max_examples=25)
@given(parts=st.lists(_PROSE | _RUNS.map(lambda run: run[0] * run[1]), min_size=4, max_size=10))
def test_windows_give_the_ids_of_the_whole(tokenizer, parts):
    texts = ["short", "".join(parts), ""]
    whole = tokenizer._encode_batch(texts)
    assert tokenizer.encode_batch(texts) == whole
    assert [row.tolist() for row in tokenizer.encode_arrays(texts)] == whole


def test_the_library_never_sees_more_than_a_window(tokenizer, monkeypatch):
    seen, encode = [], tokenizer._encode_arrays
    monkeypatch.setattr(tokenizer, "_encode_arrays", lambda t: seen.extend(t) or encode(t))
    tokenizer.encode_arrays(["wrap the text " * 2000])
    assert max(map(len, seen)) == WINDOW and sum(map(len, seen)) < 2 * 28_000


def test_a_text_without_any_break_is_refused():
    with pytest.raises(UserError, match="no break in 16,384 characters"):
        long_texts.encode_in_windows(lambda text: np.zeros(1, int), "a" * 100_000)
