"""In transformers, an export gets the same prompt, stops at the same token and scores alike."""

import json

import pytest
import torch

from megatron.config.inference import SamplingConfig
from megatron.data.chat import Conversation, Message, chat_format
from megatron.inference.defaults import sampling_defaults
from megatron.pretrained.inheritance import open_pretrained
from tests.hf.chat_models import (
    CHATML,
    EOD,
    SIZE,
    base_model,
    exported,
    generated,
    post_train,
    run,
    tokenizer_of,
    turns,
)
from tests.hf.models import load, saved, transformers

PROMPTS = ["wrap the text", "width of a long line, in"]
CHATS = [turns("wrap", "the text"), turns("a long line", "is cut", "again", "at its width")]
PAIRS = [{"chosen": chat, "rejected": [*chat[:-1], turns("", "no")[1]]} for chat in CHATS]


def continued(folder, ids, **options):
    """As transformers does it, by the folder's generation_config.json."""
    ids = torch.tensor([ids])
    mask = torch.ones_like(ids)
    whole = load(folder).generate(ids, attention_mask=mask, max_new_tokens=12, **options)
    return whole[0, ids.shape[1] :].tolist()


def test_generation_stops_and_penalises_as_the_models_file_says():
    plain = base_model()
    prompts = [tokenizer_of(plain)(text).input_ids for text in PROMPTS]
    penalised = continued(plain, prompts[0], repetition_penalty=3.0)
    file = {"eos_token_id": [EOD, penalised[-2]], "repetition_penalty": 3.0, "do_sample": False}
    model = base_model(generation=file)
    expected = [continued(model, ids) for ids in prompts]
    assert expected[0] == penalised[:-1] != continued(plain, prompts[0])[:-1]
    rows = generated(model, "--max-new-tokens", 12, "--prompt", *PROMPTS)
    assert [row["ids"] for row in rows] == expected and rows[0]["finished"]


@pytest.mark.parametrize(
    ("typed", "stored", "expected"),
    [
        ({}, {"do_sample": True, "top_p": 0.9}, {"top_p": 0.9, "top_k": 50}),
        ({"temperature": 1.0}, {"temperature": 0.6, "top_k": 5}, {"temperature": 1.0, "top_k": 5}),
        ({"top_k": 0}, {"do_sample": False}, {"top_k": 0}),
        ({"greedy": True}, {"do_sample": True, "top_k": 3}, {"greedy": True, "top_k": 3}),
    ],
)
def test_typed_flags_beat_the_models_defaults(typed, stored, expected):
    assert sampling_defaults(SamplingConfig(**typed), stored) == SamplingConfig(**expected)


def test_the_file_goes_through_training_to_the_export_with_the_chats_end():
    file = {"bos_token_id": 1, "eos_token_id": [EOD, 7], "pad_token_id": 0}
    file |= {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    source = base_model(template=CHATML, generation=file)
    ours = post_train("sft", source, [{"messages": chat} for chat in CHATS])
    theirs = transformers.GenerationConfig.from_pretrained(folder := exported(ours)).to_diff_dict()
    assert sorted(theirs["eos_token_id"]) == [EOD, 7, SIZE + 1]
    assert all(theirs[key] == value for key, value in file.items() if key != "eos_token_id")
    chat = [{"role": "system", "content": "be brief"}, *turns("wrap")]
    ids = tokenizer_of(folder).apply_chat_template(chat, add_generation_prompt=True).input_ids
    flags = "--greedy", "--max-new-tokens", 12, "--system", "be brief", "--prompt", "wrap"
    assert generated(ours, *flags)[0]["ids"] == continued(folder, ids, do_sample=False)


def trained_ids(checkpoint, chat):
    ours = chat_format(open_pretrained(str(checkpoint)).tokenizer())
    ids, answers, *_ = ours.render(Conversation([Message(**turn) for turn in chat]))
    return ids[: answers[-1].stop]


def test_the_built_in_format_is_exported_after_post_training_only(tmp_path):
    run("convert", "--from-hf", base_model(), "--save", tmp_path)
    assert tokenizer_of(exported(tmp_path)).chat_template is None
    ours = post_train("sft", tmp_path, [{"messages": chat} for chat in CHATS])
    folder = exported(ours)
    for chat in CHATS:
        assert tokenizer_of(folder).apply_chat_template(chat).input_ids == trained_ids(ours, chat)
        assert trained_ids(folder, chat) == trained_ids(ours, chat)


_THEN_EOS = CHATML.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}\n")
_NO_END = "{% for m in messages %}{{ m.role + ': ' + m.content + '\\n' }}{% endfor %}"
_NO_END += "{% if add_generation_prompt %}assistant:{% endif %}"


@pytest.mark.parametrize(
    ("family", "template"),
    [("llama", CHATML), ("gpt2", None), ("llama", _THEN_EOS), ("opt", _NO_END)],
    ids=["ChatML", "built in", "a document's end after the turn's", "no end token"],
)
def test_a_reward_model_scores_a_padded_batch_at_the_end_tokens(family, template):
    ours = post_train("reward", base_model(family, template), PAIRS)
    folder = exported(ours)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    batch = tokenizer_of(folder).apply_chat_template(CHATS, padding=True, return_tensors="pt")
    rows = [torch.tensor([trained_ids(ours, chat)]) for chat in CHATS]
    with torch.no_grad():
        expected = [model.score(model.base_model(row)[0][0, -1]).item() for row in rows]
        assert model(**batch).logits[:, 0].tolist() == pytest.approx(expected, abs=1e-6)
    again = open_pretrained(str(folder)).tokenizer()
    assert again.agrees_with(open_pretrained(str(ours)).tokenizer().description())


def test_gpt2_states_its_context_as_llama_cpp_reads_it(tmp_path):
    run("convert", "--from-hf", saved("gpt2"), "--save", tmp_path)
    assert json.loads((exported(tmp_path) / "config.json").read_text())["n_ctx"] == 16


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "opt", "llama"])
def test_attention_in_both_directions_is_refused(family):
    with pytest.raises(SystemExit, match="its is_causal is False"):
        generated(base_model(family, is_causal=False), "--prompt", "a")


def test_an_export_replaces_another_only_when_asked(tmp_path):
    for name, source in ("chat", base_model(template=CHATML)), ("ids", saved("gpt2")):
        run("convert", "--from-hf", source, "--save", tmp_path / name)
    folder, fresh = exported(tmp_path / "chat"), exported(tmp_path / "ids")
    run("convert", "--load", tmp_path / "chat", "--to-hf", folder)
    with pytest.raises(SystemExit, match="--overwrite"):
        run("convert", "--load", tmp_path / "ids", "--to-hf", folder)
    assert tokenizer_of(folder).chat_template == CHATML
    run("convert", "--load", tmp_path / "ids", "--to-hf", folder, "--overwrite")
    found, expected = ({f.name: f.read_bytes() for f in each.iterdir()} for each in (folder, fresh))
    assert found == expected


def test_a_genfile_is_kept_unless_a_whole_new_one_is_asked_for(tmp_path):
    def generate(*flags):
        run("generate", "--load", saved("gpt2"), "--genfile", path, "--device", "cpu", *flags)

    path = tmp_path / "samples.jsonl"
    generate("--prompt", "1")
    first = path.read_text()
    generate("--prompt", "1")
    with pytest.raises(SystemExit, match="--overwrite"):
        generate("--prompt", "2")
    with pytest.raises(SystemExit, match="only ids"):
        generate("--prompt", "words", "--overwrite")
    assert path.read_text() == first and list(tmp_path.iterdir()) == [path]
    generate("--prompt", "2", "--overwrite")
    assert json.loads(path.read_text())["prompt"] == "2"
