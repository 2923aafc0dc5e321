"""`megatron plot`"""

from collections.abc import Sequence

from megatron.config.flags.parser import parse_flags
from megatron.config.plot import PlotConfig
from megatron.config.printable import printable


def run(argv: Sequence[str]) -> None:
    config = parse_flags("plot", PlotConfig, argv)
    from megatron.data.outputs import publish_file
    from megatron.plot.curves import make_charts

    charts, notices = make_charts(config)
    if config.output:
        from megatron.plot.image import save_charts

        with publish_file(config.output, overwrite=config.overwrite) as draft:
            save_charts(charts, draft)
        notices.append(f"Wrote {config.output}.")
    else:
        from rich.console import Console

        from megatron.plot.terminal import print_chart

        for chart in charts:
            print_chart(chart, Console(soft_wrap=True))
    for notice in notices:
        print(printable(notice))
