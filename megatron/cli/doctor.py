"""`megatron doctor`"""

import os
import socket
from collections.abc import Sequence

from megatron.config.commands import DoctorConfig
from megatron.config.errors import UserError
from megatron.config.flags.parser import parse_flags
from megatron.config.launch import LaunchConfig
from megatron.data.outputs import publish_file, require_vacant
from megatron.doctor.examination import Setup, examine
from megatron.doctor.report import Report
from megatron.launch.failures import reported_once_a_machine


def run(argv: Sequence[str]) -> None:
    """Under a launcher each process examines its own device, and the first one tells all."""
    report = Report()
    with reported_once_a_machine(os.environ):
        config = parse_flags("doctor", DoctorConfig, argv)
        place = LaunchConfig(local_rank=config.local_rank).launch(os.environ)
        if place.rank == 0 and config.report and not config.overwrite:
            require_vacant(config.report)  # No two reports have the same times.
        for findings in examine(Setup(config.device, place)):
            report.add(findings)
            if place.rank == 0 and config.report:  # It is there even if the job's time runs out.
                with publish_file(config.report, overwrite=True) as draft:
                    draft.write_text(report.to_json())
            if place.rank == 0:
                print(report.section(findings), flush=True)
    who = "megatron doctor"
    if place.world_size > 1:
        who = f"rank {place.rank} on {socket.gethostname()}"
        print(f"{who}: {report.summary()}", flush=True)
    if parts := report.troubled_parts:
        raise UserError(f"{who} has found problems, shown above, in: {', '.join(parts)}.")
    if place.world_size == 1:
        print("All is well.")
