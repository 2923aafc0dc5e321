"""`megatron preprocess`"""

from collections.abc import Sequence

from megatron.cli.data_reports import report_dataset, report_skipped, report_unused
from megatron.config.flags.parser import parse_flags
from megatron.config.preprocess import PreprocessConfig
from megatron.data.preprocess import preprocess
from megatron.data.text.inputs import unused_input_flags


def run(argv: Sequence[str]) -> None:
    config = parse_flags("preprocess", PreprocessConfig, argv, allow_abbrev=True)
    report_unused(config.unused_flags() + unused_input_flags(config.inputs))
    outcome = preprocess(config)
    for prefix in outcome.prefixes:
        report_dataset("Kept the finished" if outcome.already_done else "Wrote", prefix)
    report_skipped(outcome.skipped)
