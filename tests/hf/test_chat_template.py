"""--chat-template makes a chat model's tokenizer and embedding of a base model's."""

import pytest
import torch

from megatron.config.errors import UserError
from megatron.config.tokenizer import TokenizerConfig
from megatron.data.chat import Message, chat_format
from megatron.data.tokenizer import load_tokenizer
from megatron.parallel.boxes import Box
from megatron.pretrained.inheritance import open_pretrained
from tests.data.helpers import END_OF_TEXT, write_gpt2
from tests.hf.chat_models import CHATML, EOD, SIZE, base_model, run, tokenizer_of, turns
from tests.hf.models import load, saved

BY_ROLE = (
    "{{ bos_token }}{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def opened(model, template):
    return open_pretrained(str(model), TokenizerConfig(chat_template=str(template)))


def template_file(folder, text=CHATML):
    (folder / "chat.jinja").write_text("\ufeff" + text)
    return folder / "chat.jinja"


@pytest.mark.parametrize("spare_rows", [0, 1, 5])
def test_new_rows_start_from_the_old_and_read_alike_in_any_box(spare_rows, tmp_path):
    base = base_model(vocab_size=SIZE + spare_rows)
    grown, theirs = opened(base, template_file(tmp_path)), load(base)
    assert grown.tokenizer().encode_bare("<|im_start|><|im_end|>") == [SIZE, SIZE + 1]
    spelling = tokenizer_of(base).encode("<|im_start|>", add_special_tokens=False)
    tables = {"embedding.words": theirs.model.embed_tokens, "head.words": theirs.lm_head}
    for name, table in tables.items():
        old, whole = table.weight.detach(), Box.whole(grown.shapes[name])
        expected = torch.cat([old[:SIZE], old[spelling].mean(0)[None], old[[EOD]], old[SIZE + 2 :]])
        torch.testing.assert_close(values := grown.read(name, whole), expected)
        for box in Box((SIZE - 1, 3), (2, 7)), Box((SIZE + 1, 0), (1, 32)), Box((5, 0), (2, 32)):
            assert torch.equal(grown.read(name, box), values[box.within(whole)])


def test_another_models_template_comes_with_its_end_token(tmp_path):
    donor = base_model(template=BY_ROLE)
    theirs = tokenizer_of(donor)
    theirs.add_tokens(["<|user|>", "<|assistant|>"], special_tokens=True)
    theirs.eos_token = "<|im_end|>"
    theirs.save_pretrained(donor)
    ours = opened(base_model(), donor).tokenizer()
    assert (ours.vocab_size, ours.eod) == (SIZE + 3, EOD)  # <|im_start|> is not used
    chat, messages = chat_format(ours), turns("wrap", "the", "text")
    assert ours.decode([chat.end_token]) == "<|im_end|>"
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True).input_ids
    found = chat.prompt([Message(**turn) for turn in messages])
    assert list(map(ours.token, found)) == theirs.convert_ids_to_tokens(expected)


def test_our_checkpoint_lends_its_template_and_a_second_time_adds_nothing(tmp_path):
    run("convert", "--from-hf", base_model(template=CHATML), "--save", tmp_path)
    assert opened(base_model(), tmp_path).tokenizer().vocab_size == SIZE + 2
    again = opened(tmp_path, tmp_path)
    assert again.tokenizer().description() == again.source.tokenizer().description()
    assert again.shapes == again.source.shapes


def test_a_tokenizer_without_a_first_token_and_roles_put_together(tmp_path):
    vocabulary, merges = write_gpt2(tmp_path)
    template = str(template_file(tmp_path, BY_ROLE))
    ours = load_tokenizer(
        TokenizerConfig(vocab_file=vocabulary, merge_file=merges, chat_template=template)
    )
    user, assistant = ours.token_id("<|user|>"), ours.token_id("<|assistant|>")
    expected = [END_OF_TEXT, user, *ours.encode("a"), END_OF_TEXT, assistant]
    assert chat_format(ours).prompt([Message("user", "a")]) == expected


def test_what_is_no_template_is_refused(tmp_path):
    base, notes = base_model(), template_file(tmp_path, "some notes")
    causes = {
        base: "has no chat template",
        notes: "never reads `messages`",
        "absent.jinja": "absent.jinja: No such file",
        CHATML: "not its text",
        "": "is empty",
    }
    for template, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            opened(base, template)
    with pytest.raises(UserError, match="text is ids"):
        opened(saved("gpt2"), template_file(tmp_path))
