"""`megatron plan`"""

from collections.abc import Sequence

from megatron.config.flags.command_line import read_plan_request
from megatron.config.flags.plan_commands import COMMANDS, planned_steps
from megatron.config.notices import to_stderr
from megatron.planner.cards import card_named
from megatron.pretrained.inheritance import inherit


def run(argv: Sequence[str]) -> None:
    command, *flags = argv or [""]
    if command in COMMANDS:
        steps = planned_steps(command, flags)
        from megatron.cli.plan_steps import report_steps

        print(report_steps(steps))
        return
    request, config = read_plan_request(flags if command == "pretrain" else argv, inherit)
    card_named(config.gpu)
    from megatron.cli.plan_reports import report

    to_stderr(*request.notices)
    print(report(request, config))
