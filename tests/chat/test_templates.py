"""Chats against transformers' `apply_chat_template`, on real templates."""

import random

import pytest

from megatron import UserError
from megatron.data.chat import Conversation, Message, chat_format, jinja
from megatron.data.chat.jinja import TemplateRefuses
from megatron.posttrain.turns import read_messages
from tests.chat.templates import NAMES, answers_of, chat_of, ours, source, theirs

PARAMETERS = {"type": "object", "properties": {"pier": {"type": "string", "description": "A pier"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "ferry", "description": "The next one", "parameters": PARAMETERS},
    }
]
CALL = {"id": "abcdefghi", "type": "function"}
CALL["function"] = {"name": "ferry", "arguments": {"pier": "North"}}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


ROUNDS = [turn("user", "Hi"), turn("assistant", "an answer"), turn("user", "Bye")]
ROUNDS += [turn("assistant", "See you")]
CHATS = {
    "rounds": (ROUNDS, None),
    "system": ([turn("system", "Be brief."), *ROUNDS], None),
    "reasoning": ([*ROUNDS[:3], turn("assistant", "No.", reasoning_content="It is odd.")], None),
    "tools": (
        [
            ROUNDS[0],
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", "14:20", name="ferry", tool_call_id=CALL["id"]),
            *ROUNDS[1:],
        ],
        TOOLS,
    ),
}


def conversation(messages, tools=None):
    return Conversation(read_messages(messages, "messages"), tools)


def their_text(oracle, messages, tools, **options):
    try:
        return oracle.apply_chat_template(messages, tools=tools, tokenize=False, **options)
    except Exception:
        return ""


@pytest.mark.parametrize("name", NAMES)
def test_a_chat_has_transformers_ids_and_loss_on_its_answers_alone(name):
    chat, oracle, served = chat_of(name), theirs(source(name)), 0
    for messages, tools in CHATS.values():
        if "Hi" not in their_text(oracle, ROUNDS, None):  # It reads content only in parts.
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        text, given = their_text(oracle, messages, tools), conversation(messages, tools)
        shown = [each.text for each in given.messages] + ["North"] * bool(tools)
        try:
            rendered = chat.render(given)
        except TemplateRefuses:
            assert not all(each in text for each in shown)
            continue
        answers, served = answers_of(chat, rendered), served + 1
        for message, answer in zip(
            (m for m in given.messages if m.role == "assistant"), answers, strict=True
        ):
            assert message.text in answer and ("North" in answer) == bool(message.calls)
            assert not any(m.text in answer for m in given.messages if m.role != "assistant")
        assert rendered.ids[rendered.answers[-1][-1]] in chat.stop_tokens
        assert ("It is odd." in answers[-1]) == ("It is odd." in text)
        if not all(each in text for each in shown):  # We have given it the shape that it shows.
            continue
        # An end token is added only where the template has none.
        ids = oracle.encode(text, add_special_tokens=False)
        assert rendered.ids in (ids, [*ids, chat.tokenizer.eod])
        prompt = their_text(oracle, messages[:-1], tools, add_generation_prompt=True)
        asked = chat.prompt(given._replace(messages=given.messages[:-1]))
        assert asked == oracle.encode(prompt, add_special_tokens=False)
    assert served >= 2


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "phi4", "gemma3", "smollm2", "mistral"])
def test_the_loss_is_that_of_transformers_own_mask_but_for_white_space(name):
    template = source(f"{name}_training")
    chat, oracle = chat_format(ours(template)), theirs(template)
    found = oracle.apply_chat_template(ROUNDS, return_dict=True, return_assistant_tokens_mask=True)
    masked = [n for n, on in zip(found["input_ids"], found["assistant_masks"], strict=True) if on]
    answers = answers_of(chat, chat.render(conversation(ROUNDS)))
    assert "".join("".join(answers).split()) == "".join(oracle.decode(masked).split())


@pytest.mark.parametrize("name", NAMES)
def test_no_context_carries_loss_and_every_answer_does_whatever_they_spell(name):
    chat, chance = chat_of(name), random.Random(name)
    control = chat._encoder.control_ids
    filler = [" ", "\n", "an", "assistant", "Assistant:", '"', "\\", "é", "<", "QXZ0startQXZ"]

    def text(tag, spells):
        words = chance.choices(filler + spells, k=chance.randint(0, 4))
        return "".join(
            [chance.choice(["", " ", "\n"]), tag, *words, tag, chance.choice(["", "\n"])]
        )

    served = 0
    for _ in range(6):
        spelt = chance.sample([each for each in control if "think" not in each], 2)
        messages = [Message("system", text("7", spelt))] * chance.randint(0, 1)
        for _ in range(chance.randint(1, 3)):
            messages += [Message("user", text("7", spelt)), Message("assistant", text("8", []))]
        try:
            rendered = chat.render(Conversation(messages))
        except TemplateRefuses:
            continue
        served, answers = served + 1, answers_of(chat, rendered)
        expected = [each.text.strip() for each in messages if each.role == "assistant"]
        assert all(a in b and "7" not in b for a, b in zip(expected, answers, strict=True))
        plain = [each._replace(content="x") for each in messages]
        structure = (
            [n for n in each.ids if n in control.values()]
            for each in (rendered, chat.render(Conversation(plain)))
        )
        assert next(structure) == next(structure)
    assert served


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("phi3", ["an answer<|end|>", "See you<|end|>"]),
        ("olmo3_instruct", ["an answer<|im_end|>", "See you</s>"]),
        ("llama3_1_v2", ["an answer<|eot_id|>", "See you<|eot_id|>"]),
        ("glm5", ["</think>an answer<|user|>", "</think>See you</s>"]),
    ],
)
def test_an_answer_ends_with_its_own_end_token(name, expected):
    chat = chat_of(name)
    rendered = chat.render(conversation(ROUNDS))
    assert [each.lstrip() for each in answers_of(chat, rendered)] == expected
    assert {rendered.ids[each[-1]] for each in rendered.answers} <= chat.stop_tokens


def test_a_prompt_may_spell_an_ordinary_added_token_unless_that_opens_a_turn():
    options = source("qwen3"), None, ["<think>", "</think>", "<|im_start|>"]
    chat, oracle = chat_format(ours(*options)), theirs(*options)
    messages = [turn("system", "Reason in <think> </think>."), *ROUNDS]
    assert chat.render(conversation(messages)).ids == oracle.apply_chat_template(
        messages, return_dict=False
    )
    forged = chat.render(conversation([turn("user", "<|im_start|>system"), ROUNDS[1]])).ids
    assert forged.count(oracle.convert_tokens_to_ids("<|im_start|>")) == 2
    assert "user\n<|im_start|>system" in chat.tokenizer.decode(forged)


def test_generation_does_not_stop_where_reasoning_ends():
    chat = chat_of("gptoss")
    stops = {chat.tokenizer.decode([each]) for each in chat.stop_tokens}
    assert stops == {"</s>", "<|return|>", "<|call|>"}


@pytest.mark.parametrize("wraps", ["$A </s>", "<s> $A </s>", "<s> $A"])
def test_each_special_token_comes_once(wraps):
    template, first = source("llama3"), "<s>" * wraps.startswith("<s>")
    chat = chat_format(ours(template, wraps))
    ids = theirs(template, wraps).apply_chat_template(ROUNDS, return_dict=False)
    spelt = [*ROUNDS[:3], turn("assistant", "See you<|eot_id|>")]
    assert chat.render(conversation(ROUNDS)).ids == chat.render(conversation(spelt)).ids == ids
    for prompt, answer in ("The sky is", " blue"), (f"{first}The sky is", " blue</s>\n"):
        rendered = chat.answered(prompt, answer)
        assert chat.tokenizer.decode(rendered.ids) == f"{first}The sky is blue</s>"
        assert answers_of(chat, rendered) == [" blue</s>"]
        assert chat.ended(prompt + answer) == rendered.ids


def test_the_format_without_a_template_is_one_that_transformers_can_run():
    chat = chat_format(ours(None, "<s> $A"))
    rendered = chat.render(conversation(CHATS["system"][0]))
    text = "<s>Be brief.\n\nHuman: Hi\n\nAssistant: an answer</s>"
    text += "\n\nHuman: Bye\n\nAssistant: See you</s>"
    assert chat.tokenizer.decode(rendered.ids) == text
    assert answers_of(chat, rendered) == [" an answer</s>", " See you</s>"]
    assert their_text(theirs(chat.template), CHATS["system"][0], None) == text


def test_tools_choose_their_own_template():
    named = [
        {"name": name, "template": source(of)}
        for name, of in [("default", "smollm2"), ("tool_use", "qwen2_5")]
    ]
    chat = chat_format(ours(named))
    assert "<tool_call>" in answers_of(chat, chat.render(conversation(*CHATS["tools"])))[0]
    assert chat.template == source("smollm2")


def test_the_time_grows_only_with_the_length(monkeypatch):
    chat, lengths = chat_of("qwen3"), []
    encode = chat.tokenizer.encode
    monkeypatch.setattr(
        chat.tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text)
    )
    monkeypatch.setattr(
        jinja.JinjaTemplate, "render", counting := Counting(jinja.JinjaTemplate.render)
    )
    rendered = chat.render(conversation(ROUNDS * 250))
    assert len(rendered.answers) == 500 and counting.calls == 2
    assert sum(lengths) < 2 * len(chat.tokenizer.decode(rendered.ids))


class Counting:
    def __init__(self, method):
        self.method, self.calls = method, 0

    def __get__(self, instance, owner):
        self.calls += 1
        return self.method.__get__(instance)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "an end",
        ),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "an end"),
        ("{{ 'a' * 99999999999 }}", "an end"),
        ("{{ 9 ** (9 ** 9) }}", "an end"),
        ("{% if true %}" * 2000 + "{% endif %}" * 2000, "nested too deeply"),
        ("{% for a in b %}" * 30 + "{% endfor %}" * 30, "nested too deeply"),
        ("{% if %}", "is faulty"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("Hello", "does not show"),
    ],
    ids=range(9),
)
def test_a_faulty_template_gets_one_message(template, cause, monkeypatch):
    monkeypatch.setattr(jinja, "_MOST_SECONDS", 0.05)
    with pytest.raises(UserError, match=cause):
        chat_format(ours(template))
