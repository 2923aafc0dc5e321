"""`megatron merge`"""

import os
from collections.abc import Sequence

from megatron.cli.data_reports import report_dataset, report_unused
from megatron.config.flags.parser import parse_flags
from megatron.config.mpi import MpiProcess
from megatron.config.preprocess import MergeConfig
from megatron.config.variables import number
from megatron.data.merge import merge


def run(argv: Sequence[str]) -> None:
    config = parse_flags("merge", MergeConfig, argv, allow_abbrev=True)
    process = MpiProcess.of(os.environ)
    rank = process.rank if process else number(os.environ, "RANK", default=0)
    if config.merge == "distributed" and rank:
        return  # Scripts start such a merge on many ranks, and the first does it all.
    report_unused(config.unused_flags())
    report_dataset("Wrote", merge(config))
