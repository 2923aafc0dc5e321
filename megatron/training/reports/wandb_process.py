"""A script that gives the wandb library the JSON lines of its standard input.

The first line holds the arguments of `wandb.init`. Each later one holds a step and its values, and
the last the run's exit code. It imports nothing of ours, so it starts without torch.
"""

import json
import os
import sys
from typing import Any

_TIMEOUTS = {"WANDB_INIT_TIMEOUT": "30", "WANDB_FINISH_TIMEOUT": "20"}


def main() -> None:
    os.environ.update(_TIMEOUTS | os.environ)
    start = json.loads(sys.stdin.readline())
    sys.argv = start.pop("argv")  # wandb shows it as the run's command.
    run, exit_code = _open_run(start), 1
    if not (run.offline or run.disabled):
        _tell(f"wandb: logging to {run.url}")
    # A resumed run would warn of each step that it already has.
    first_step = run.summary.get("_step", -1) + 1 if run.resumed else 0
    for line in sys.stdin:
        if not line.endswith("\n"):  # The rank was killed.
            break
        message = json.loads(line)
        exit_code = message.get("exit_code", exit_code)
        if message.get("step", -1) >= first_step:
            run.log(message["values"], step=message["step"])
    run.finish(exit_code)


def _open_run(arguments: dict[str, Any]) -> Any:
    import wandb

    # Unless quiet, it ends with a table whose lines a monitor could take for the log's.
    settings = {"quiet": True, "console": "off", "program": sys.argv[0]}
    arguments |= {"allow_val_change": True, "settings": settings}
    try:
        return wandb.init(**arguments)
    except wandb.Error as error:
        wandb.teardown()
        arguments |= {"mode": "offline", "resume": None}
        run = wandb.init(**arguments)
        _tell(f"Cannot start wandb online ({error}). It logs offline, for `wandb sync`.")
        return run


def _tell(text: str) -> None:
    print(" ".join(text.split()), file=sys.stderr, flush=True)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        _tell(f"wandb has failed: {error!r}")
        os._exit(1)  # Its exit hook would only fail again.
