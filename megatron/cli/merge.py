"""`megatron merge`"""

import os
from collections.abc import Sequence

from megatron.cli.data_reports import report_dataset, report_unused
from megatron.config.parser import parse_flags
from megatron.config.preprocess import MergeConfig
from megatron.data.merge import merge


def run(argv: Sequence[str]) -> None:
    config = parse_flags("merge", MergeConfig, argv, allow_abbrev=True)
    if config.merge == "distributed" and os.environ.get("RANK", "0") != "0":
        return  # Scripts start such a merge on many ranks, and the first does it all.
    report_unused(config.unused_flags())
    report_dataset("Wrote", merge(config))
