import pytest

from megatron.config.errors import UserError
from megatron.config.flags.parser import parse_flags
from megatron.config.tokenizer import TokenizerConfig


def parse(line):
    return parse_flags("test", TokenizerConfig, line.split())


@pytest.mark.parametrize(
    ("line", "kind", "unused"),
    [
        ("--vocab v --merge-file m", "GPT2BPETokenizer", []),
        ("--vocab-size 9", "NullTokenizer", []),
        ("--tokenizer-model tok.model", "GPTSentencePieceTokenizer", []),
        ("--tokenizer-model org/name --vocab-size 9", "HuggingFaceTokenizer", ["--vocab-size"]),
        ("--tokenizer-name-or-path p", "PretrainedFromHF", []),
        ("--vocab-file v --merge-file m --vocab-size 9", "GPT2BPETokenizer", ["--vocab-size"]),
        (
            "--tokenizer-type llama2tokenizer --tokenizer-model m --vocab-extra-ids 2",
            "Llama2Tokenizer",
            ["--vocab-extra-ids"],
        ),
        (
            "--tokenizer-type PretrainedFromHF --tokenizer-name-or-path p --vocab-extra-ids 2",
            "PretrainedFromHF",
            [],
        ),
    ],
)
def test_type_and_unused_flags(line, kind, unused):
    config = parse(line)
    config.require_inputs()
    assert (config.chosen_type, config.unused_flags()) == (kind, unused)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "GPT2BPETokenizer needs --vocab-file and --merge-file"),
        ("--tokenizer-type NullTokenizer", "needs --vocab-size"),
        ("--tokenizer-type HuggingFaceTokenizer", "needs --tokenizer-model"),
        ("--tokenizer-type BertWordPieceCase", "BertWordPieceCase is not supported"),
        ("--tokenizer-type Tiktoken", "must be one of GPT2BPETokenizer"),
        ("--vocab-size 1", "at least 2"),
        ("--vocab-size 2147483648", "below 2147483648"),
    ],
)
def test_mistakes(line, message):
    with pytest.raises(UserError, match=message):
        parse(line).require_inputs()
