"""From users' JSONL to rows."""

import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron import UserError
from megatron.config.tokenizer import TokenizerConfig
from megatron.data.chat import Message, chat_format
from megatron.data.tokenizer import NullTokenizer, load_tokenizer
from megatron.posttrain.forms import Conversations, Pairs, Prompts
from megatron.posttrain.records import Dropped, Record
from megatron.posttrain.splits import StageSplitPart
from megatron.posttrain.streams import pack
from megatron.posttrain.tokenized import Reading, tokenized
from megatron.pretrained.hf.tokenizer_files import read_tokenizer, write_tokenizer
from tests.data.helpers import write_gpt2
from tests.hf.models import transformers
from tests.posttrain.rig import documents, on_ranks, words, write_jsonl

TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello there"},
    {"role": "user", "content": "Bye"},
    {"role": "assistant", "content": "See you"},
]
END = "<|endoftext|>"
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content + eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


@pytest.fixture
def tokenizer(tmp_path):
    write_gpt2(tmp_path)
    return load_tokenizer(
        TokenizerConfig(vocab_file=tmp_path / "vocab.json", merge_file=tmp_path / "merges.txt")
    )


def read(form, record, tokenizer):
    """Each document's text, and that of its targets."""
    try:
        found = form.encode(Record(record, {}), chat_format(tokenizer), Counter())
    except Dropped:
        return []
    return [(tokenizer.decode(c >> 2), tokenizer.decode(c[c & 1 == 1] >> 2)) for c in found]


def test_without_a_template_it_is_deepspeed_chats_format(tokenizer):
    prompt = f"Be brief.\n\nHuman: Hi\n\nAssistant: Hello there{END}\n\nHuman: Bye\n\nAssistant:"
    whole = f"{prompt} See you{END}", f" Hello there{END} See you{END}"
    assert read(Conversations(200), {"messages": TALK}, tokenizer) == [whole]
    assert read(Prompts(200), {"messages": TALK}, tokenizer)[0][0] == prompt
    for record in {"prompt": "Bye", "chosen": TALK}, {"prompt": TALK[:1], "chosen": TALK[1:]}:
        assert read(Prompts(200), record, tokenizer)[0][0] == prompt
        assert read(Conversations(200), record, tokenizer) == [whole]
    record = {"prompt": "Hel", "chosen": "lo", "rejected": "p me"}
    assert read(Pairs(200), record, tokenizer) == [
        (f"Hello{END}", f"lo{END}"),
        (f"Help me{END}", f"p me{END}"),
    ]


def test_a_template_gives_transformers_ids(tokenizer, tmp_path):
    tokenizer.settings = {"chat_template": TEMPLATE}
    write_tokenizer(tmp_path / "hf", tokenizer)
    tokenizer = read_tokenizer(tmp_path / "hf")
    theirs, chat = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "hf"),
        chat_format(tokenizer),
    )
    expected = theirs.apply_chat_template(TALK[:-1], add_generation_prompt=True, return_dict=False)
    assert chat.prompt([Message(**each) for each in TALK[:-1]]) == expected
    text = theirs.apply_chat_template(TALK, tokenize=False).rstrip()
    assert read(Conversations(200), {"messages": TALK}, tokenizer) == [
        (text, f"Hello there{END}See you{END}")
    ]
    pair = {"prompt": TALK[:-1], "chosen": TALK[-1:], "rejected": "No"}
    assert [answer for _, answer in read(Pairs(200), pair, tokenizer)] == [
        f"See you{END}",
        f"No{END}",
    ]
    assert chat.end_token == tokenizer.eod


def test_a_long_text_is_all_trained_on_and_useless_records_are_dropped():
    ids = NullTokenizer(101)
    parts = read(Conversations(4), {"text": words(range(8))}, ids)
    assert " ".join(targets for _, targets in parts) == words([*range(1, 8), 100])
    assert read(Conversations(4), {"prompt": "1 2 3 4", "chosen": "5"}, ids) == []
    assert read(Pairs(4), {"prompt": "1 2", "chosen": "3 4 5", "rejected": "3 4 6"}, ids) == []
    assert read(Prompts(2), {"prompt": "1 2 3"}, ids) == []


def codes(path, cache, skips=False, stage=None):
    return tokenized(
        Reading(path, Conversations(16), stage, skips), chat_format(NullTokenizer(101)), cache
    ).dataset


def test_a_file_as_users_save_it(tmp_path):
    records = [
        {"prompt": "1", "chosen": "2"},
        {"messages": [{"role": "assistant", "content": "3"}]},
    ]
    clean = write_jsonl(tmp_path / "clean.jsonl", records)
    text = clean.read_text().replace("prompt", "Prompt").replace("assistant", "Assistant")
    (tmp_path / "odd.txt").write_text("\ufeff" + text.replace("\n", "\r\n \r\n"))
    assert (
        codes(tmp_path / "odd.txt", tmp_path).tokens.tolist()
        == codes(clean, tmp_path).tokens.tolist()
    )


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": "1', "invalid JSON"),
        (b'{"text": "\xff"}', "invalid UTF-8"),
        (b'{"problem": "1"}', "missing key"),
        (b'{"prompt": 1, "chosen": "2"}', "not text"),
        (b'{"messages": "1"}', "not messages"),
        (b'{"messages": [{"role": "cat", "content": "1"}]}', "cannot be encoded"),
    ],
)
def test_a_bad_record_is_named_or_counted(line, reason, tmp_path):
    (tmp_path / "data.jsonl").write_bytes(b'{"text": "1"}\n\n' + line)
    with pytest.raises(UserError, match=f"data.jsonl:3: {reason}"):
        codes(tmp_path / "data.jsonl", tmp_path)
    assert codes(tmp_path / "data.jsonl", tmp_path, skips=True).metadata["notes"] == {
        f"skipped: {reason}": 1
    }


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.data.text.chunks.CHUNK_BYTES", 1 << 14)
    peaks = []
    for count in 300, 3000:
        path = write_jsonl(tmp_path / f"{count}.jsonl", [{"text": words(range(60))}] * count)
        tracemalloc.start()
        assert len(codes(path, tmp_path)) == 4 * count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


def test_the_stages_get_disjoint_shares(tmp_path):
    path = write_jsonl(tmp_path / "data.jsonl", ({"text": str(n)} for n in range(100)))
    shares = [
        (codes(path, tmp_path, stage=StageSplitPart((2, 4, 4), n)).tokens[::2] >> 2).tolist()
        for n in range(3)
    ]
    assert list(map(len, shares)) == pytest.approx([20, 40, 40], abs=10)
    assert sorted(itertools.chain(*shares)) == [*range(100)]


@pytest.mark.parametrize(
    "spelling", ["{0}/a.jsonl:0.25,{0}/b.jsonl:0.75", "1 {0}/a.jsonl 3 {0}/b.jsonl"]
)
def test_files_are_mixed_by_weight_and_repeat_only_when_used_up(spelling, tmp_path):
    for name, ids in ("a", range(3)), ("b", range(10, 40)):
        write_jsonl(tmp_path / f"{name}.jsonl", ({"text": words([n] * 15)} for n in ids))

    def firsts(trainer):
        batches = next(trainer._reader.read(trainer.algorithm.job.corpus.train, [range(24)]))
        return Counter(ids[0] for ids, _ in documents(batches))

    (seen,) = on_ranks(firsts, "sft", f"--data-path {spelling.format(tmp_path)} --split 1,0,0")
    assert [seen.pop(n) for n in range(3)] == [2, 2, 2] and list(seen.values()) == [1] * 18


@given(st.lists(st.integers(1, 9), min_size=1, max_size=30))
def test_rows_are_as_full_as_the_order_allows(lengths):
    bounds = pack(np.array(lengths), 9).tolist()
    assert (bounds[0], bounds[-1]) == (0, len(lengths))
    for start, end in itertools.pairwise(bounds):
        assert sum(lengths[start:end]) <= 9 < sum([*lengths, 9][start : end + 1])
