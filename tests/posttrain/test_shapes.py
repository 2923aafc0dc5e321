"""The records that people have, and what is trained of each."""

import gzip
import json
import random
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from megatron import UserError
from megatron.data.chat import chat_format
from megatron.data.text.documents import BadRecordError
from megatron.posttrain.forms import PLAIN, Conversations, Pairs, Prompts
from megatron.posttrain.records import Dropped, Record
from megatron.posttrain.rows import decoded
from megatron.posttrain.showing import marked
from megatron.posttrain.tokenized import Reading, tokenized
from tests.chat.templates import chat_of, ours

RECORDS = Path(__file__).with_name("records")
SFT, PAIRS, PROMPTS = Conversations(2000), Pairs(2000), Prompts(2000)
END = "<|im_end|>"


def said(role, text):
    return f"<|im_start|>{role}\n{text}{END}\n"


def asked(question):
    return said("user", question) + "<|im_start|>assistant\n"


def answered(question, answer):
    return f"{asked(question)}[[{answer}{END}]]"


@pytest.fixture
def rows(tmp_path):
    def read(path, form=SFT, template="qwen3_instruct_2507", **how):
        chat = chat_of(template)
        found = tokenized(Reading(RECORDS / path, form, **how), chat, tmp_path / "cache")
        read.notes = found.notes
        return [marked(each, chat.tokenizer) for each in decoded(found.dataset.tokens)]

    return read


def shown(record, form=SFT, columns=None, chat=None):
    chat = chat or chat_of("qwen3_instruct_2507")
    codes = form.encode(Record(record, columns or {}), chat, Counter())
    return [marked(next(decoded(each)), chat.tokenizer) for each in codes]


CALL = '<tool_call>\n{"name": "next_ferry", "arguments": {"pier": "North"}}\n</tool_call>'
BRIEF = said("system", "Be brief.")
EXPECTED = {
    "alpaca.json": [
        answered("Give the plural.\n\nmouse", "mice"),
        answered("Name a colour.", "Teal."),
    ],
    "content_parts.jsonl": [answered("Name a fruit.", "A plum.")],
    "prompt_completion.jsonl": ["The sky is[[ blue.</s>]]", answered("Name a bird.", "A wren.")],
    "sharegpt.jsonl": [BRIEF + answered("Name a river.", "The Elbe.")],
    "weighted_turns.jsonl": [
        said("user", "What is 2 + 3?")
        + said("assistant", "Six.")
        + answered("Check again.", "Five.")
    ],
    "implicit_prompt.jsonl": ["\n\nHuman: Name a fish.\n\nAssistant:[[ A pike.</s>]]"],
    "other_prompt_keys.jsonl": [
        BRIEF + answered("Name a tree.", "Oak."),
        answered("Name a planet.", "Mars."),
        answered("Name a metal.", "Tin."),
    ],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_the_loss_falls_on_the_answers(name, rows):
    assert rows(name) == EXPECTED[name]


@pytest.mark.parametrize("name", ["other_prompt_keys.jsonl", "implicit_prompt.jsonl"])
def test_pairs_and_prompts_have_the_same_question(name, rows):
    both = rows(name, PAIRS)
    assert both[::2] == EXPECTED[name] and set(rows.notes) <= {PLAIN}
    questions = [each.partition("[[")[0] for each in both]
    assert questions[::2] == questions[1::2] and both[0] != both[1]
    assert [each.replace("[[", "").removesuffix("]]") for each in rows(name, PROMPTS)] == questions[
        ::2
    ]


def test_a_tool_call_is_trained_and_its_result_is_not(rows):
    empty, null = rows("tool_calls.jsonl")
    result = answered("<tool_response>\n14:20\n</tool_response>", "It leaves at 14:20.")
    assert empty == null and empty.endswith(f"assistant\n[[{CALL}{END}]]\n{result}")
    assert empty.count("[[") == 2 and "When the next ferry leaves." in empty
    with pytest.raises(UserError, match=r"tool_calls.jsonl:1: .* cannot show a tool call"):
        rows("tool_calls.jsonl", template="smollm2")


def test_tools_that_the_template_would_hide_are_refused():
    record = {"question": "Q", "answer": "A", "functions": [{"name": "ferry"}]}
    assert '{"name": "ferry"}' in shown(record)[0]
    with pytest.raises(BadRecordError, match="does not show tools"):
        shown(record, chat=chat_of("smollm2"))


def test_other_spellings_of_a_tool_call():
    record = json.loads((RECORDS / "tool_calls.jsonl").read_text().splitlines()[0])
    question, call, result, answer = (
        each["content"] or each["tool_calls"][0] for each in record["messages"]
    )
    roles = "human", "function_call", "observation", "gpt"
    values = question, json.dumps(call["function"]), result, answer
    sharegpt = [{"from": role, "value": value} for role, value in zip(roles, values, strict=True)]
    expected = shown(record)
    assert shown({"conversations": sharegpt, "tools": json.dumps(record["tools"])}) == expected
    del record["tools"]
    for name in "qwen3_instruct_2507", "llama3_1", "deepseekv3", "qwen3_coder":
        call["function"]["arguments"] = {"pier": "North"}
        expected = shown(record, chat=chat_of(name))
        call["function"]["arguments"] = '{"pier": "North"}'
        assert shown(record, chat=chat_of(name)) == expected


def test_reasoning_is_trained_as_the_template_shows_it_or_else_counted(rows):
    thought = "<think>\nSeven times thirteen is 91.\n</think>\n\nNo."
    assert rows("reasoning.jsonl", template="qwen3") == [answered("Is 91 prime?", thought)]
    rows("reasoning.jsonl", template="llama3")
    assert rows.notes == {"with 'reasoning', which the chat format does not show": 1}


def test_only_the_completion_is_trained_and_a_bad_one_is_not():
    turns = [{"role": role, "content": role[0]} for role in ("user", "assistant", "user")]
    record = {"prompt": turns, "completion": "Yes"}
    assert shown(record) == [said("user", "u") + said("assistant", "a") + answered("u", "Yes")]
    for bad in {"label": False}, {"label": "False"}, {"weight": 0}:
        with pytest.raises(Dropped, match="their own label or weight"):
            shown(record | bad)
    with pytest.raises(BadRecordError, match="a label of 0"):
        shown(record | {"label": 0})


USER = [{"role": "user", "content": "Q"}]


@pytest.mark.parametrize(
    ("record", "columns", "question"),
    [
        ({"instruction": "Solve.", "question": "Q"}, {}, "Solve.\n\nQ"),
        ({"prompt": "Translate.", "input": "Q"}, {}, "Translate.\n\nQ"),
        ({"instruction": "Q", "input": "", "context": "C"}, {}, "Q\n\nC"),
        ({"prompt": "", "question": "Q"}, {}, "Q"),
        ({"prompt": "Q", "system": ""}, {}, "Q"),
        ({"prompt": "Q", "input": ""}, {}, "Q"),
        ({"messages": json.dumps(USER)}, {}, "Q"),
        ({"prompt": "other", "problem": "Q"}, {"problem": "instruction"}, "Q"),
        ({"prompt": "Q"}, {"prompt": "instruction"}, "Q"),
    ],
)
def test_all_of_a_question_is_the_prompt(record, columns, question):
    assert shown(record | {"answer": 42}, SFT, columns) == [answered(question, "42")]
    pair = {"chosen": {"from": "chatgpt", "value": "A"}, "rejected": "B"}
    assert shown(record | pair, PAIRS, columns) == [answered(question, each) for each in "AB"]


def test_a_column_that_is_named_beats_the_usual_ones():
    chat = [*USER, {"role": "assistant", "content": "old"}]
    record = {"messages": chat, "better": "new", "formatted": "T"}
    assert shown(record) == [answered("Q", "old")]
    assert shown(record, SFT, {"better": "completion"}) == [answered("Q", "new")]
    assert shown(record, SFT, {"formatted": "text"}) == ["T[[</s>]]"]


def test_a_humans_turn_in_a_pairs_text_is_never_trained():
    start = "\n\nHuman: a\n\nAssistant:"
    record = {"chosen": f"{start} b\n\nHuman: c\n\nAssistant: d", "rejected": f"{start} e"}
    for form in SFT, PAIRS:
        with pytest.raises(Dropped, match="part before the human's last turn"):
            shown(record, form)


def test_a_prompt_under_an_unknown_name_is_asked_for():
    record = {"problem": "Name a tree.", "good": "An oak", "rejected": "An ox", "id": "a1"}
    columns = {"good": "chosen", "id": "ignore"}
    with pytest.raises(BadRecordError) as caught:
        shown(record, PAIRS, columns)
    assert "--columns instruction=problem" in caught.value.detail
    assert shown(record, PAIRS, columns | {"problem": "instruction"})[1] == answered(
        "Name a tree.", "An ox"
    )
    assert shown(record, PAIRS, columns | {"problem": "ignore"})[1] == "An[[ ox</s>]]"


NAMES = """
    messages conversations prompt instruction question input context system completion response
    chosen rejected text history note
"""


@pytest.mark.parametrize("form", [SFT, PAIRS, PROMPTS], ids=["sft", "pairs", "prompts"])
def test_no_field_with_text_is_dropped_unseen(form):
    chance, chat, served = random.Random(0), chat_format(ours(None)), 0
    for _ in range(1500):
        fields = {}
        needed = ["chosen", "rejected"] * (form is PAIRS)
        for name in needed + chance.sample(NAMES.split(), chance.randint(1, 5)):
            roles = chance.choice([["user"], ["assistant"], ["user", "assistant"], None, None])
            if name == "history":
                fields[name] = [["history:0;", "history:1;"]]
            elif roles and name in "messages conversations prompt completion chosen rejected":
                fields[name] = [{"role": r, "content": f"{name}:{r};"} for r in roles]
            else:
                fields[name] = f"{name}:;"
        record, notes = Record(fields, {}), Counter()
        try:
            codes = form.encode(record, chat, notes)
        except (BadRecordError, Dropped):
            continue
        if any("after the last answer" in note for note in +notes):
            continue
        text, served = "".join(chat.tokenizer.decode(each >> 2) for each in codes), served + 1
        loss = "".join(chat.tokenizer.decode(each[each & 1 == 1] >> 2) for each in codes)
        answers = ("completion", "response", "chosen", "rejected") * (form is PROMPTS)
        for name, value in fields.items():
            turns = [value] if isinstance(value, str) else value
            texts = [each["content"] if isinstance(each, dict) else each for each in turns]
            wanted = [each for each in texts if form is not PROMPTS or "assistant" not in each]
            is_shown = all(str(each[0] if name == "history" else each) in text for each in wanted)
            assert is_shown or name in (*record.unused(), *answers), f"{name} of {fields}"
        assert form is PROMPTS or not any(
            each in loss for each in ("user;", "system:", "question:")
        )
    assert served > 100


def as_jsonl(records):
    return "".join(json.dumps(each) + "\n" for each in records)


def in_capitals(value):
    if isinstance(value, dict):
        return {
            key.title(): in_capitals(each) if key in ("messages", "conversations") else each
            for key, each in value.items()
        }
    return list(map(in_capitals, value))


@pytest.mark.parametrize("name", sorted(path.name for path in RECORDS.iterdir()))
def test_a_file_gives_the_same_rows_however_it_is_saved(name, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron.data.text.chunks.CHUNK_BYTES", 50)
    text = (RECORDS / name).read_text()
    records = (
        json.loads(text) if name.endswith(".json") else list(map(json.loads, text.splitlines()))
    )
    variants = {
        "windows.txt": "\ufeff" + as_jsonl(in_capitals(records)).replace("\n", "\r\n \r\n"),
        "array.json": "\ufeff" + json.dumps(records, indent=2).replace("\n", "\r\n") + "\n\n",
        "nulls.jsonl": as_jsonl({"tools": None, "text": None} | each for each in records),
    }
    for file, content in variants.items():
        (tmp_path / file).write_text(content, encoding="utf-8", newline="")
    (tmp_path / "array.json.gz").write_bytes(gzip.compress(json.dumps(records).encode()))
    expected = rows(name)
    for file in *variants, "array.json.gz":
        assert rows(tmp_path / file) == expected
    if name != "prompt_completion.jsonl":  # A column cannot hold both texts and lists.
        table = pyarrow.Table.from_struct_array(pyarrow.array(records))
        pyarrow.parquet.write_table(table, tmp_path / "table.parquet")
        assert rows(tmp_path / "table.parquet") == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"text": "a"} {"text": "b"}]', "at record 1 a comma or the closing bracket is missing"),
        ('[{"text": "a"}, {"text": "b', "at record 2 the JSON is invalid"),
        ('[{"text": "a"}]\n[{"text": "b"}]', "more follows the array's end"),
        ('[{"text": "a"}, {"text": 1}]', "record 2: not text"),
        ('{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "not 0 or 1"),
        ('{"messages": [{"role": "assistant", "content": null}]}', "'content' is missing or null"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "the type 'image'"),
        ('{"messages": [{"role": "cat", "content": "a"}]}', "has no role 'cat'"),
        (
            '{"prompt": "a", "output": "b"}\n{"prompt": "a", "output": "b", "system": "c"}',
            "some prompts chats",
        ),
        (
            '{"messages": [{"role": "assistant", "content": "a"}], "prompt": "b", "output": "c"}',
            "two conversations",
        ),
        (
            '{"question": "a", "answer": "b", "tools": [{"name": "<|im_end|>"}]}',
            "spells the control token",
        ),
        ("prompt,completion", "must be JSONL, one JSON array, or named .parquet"),
        ('{"text": ' + "[" * 200 + "]" * 200 + "}", "nested too deeply"),
        ('{"\\u001b[2J": "a"}', r"has '\\x1b\[2j'"),
    ],
    ids=range(14),
)
def test_a_fault_is_named(content, message, rows, tmp_path):
    (tmp_path / "data.json").write_text(content)
    with pytest.raises(UserError, match=message):
        rows(tmp_path / "data.json")
