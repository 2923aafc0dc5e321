"""`megatron train-tokenizer`"""

from collections.abc import Sequence

from megatron.cli.data_reports import report_skipped, report_unused
from megatron.config.flags.parser import parse_flags
from megatron.config.preprocess import TrainTokenizerConfig
from megatron.data.text.inputs import unused_input_flags
from megatron.data.tokenizer.training import train_tokenizer


def run(argv: Sequence[str]) -> None:
    config = parse_flags("train-tokenizer", TrainTokenizerConfig, argv)
    report_unused(unused_input_flags(config.inputs))
    written, skipped = train_tokenizer(config)
    print(f"Wrote {' and '.join(map(str, written))}: {config.vocab_size:,} tokens")
    report_skipped(skipped)
