"""Runs the parts in turn and gathers their findings. This process never imports torch.

Each part has a process of its own. A wild kernel spoils its process's CUDA context for good, and a
bad driver may crash or hang it, yet the other parts must still run.
"""

import importlib
import json
import logging
import signal
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from megatron.config.errors import RankCrashed, UserError
from megatron.config.launch import Launch
from megatron.config.notices import log
from megatron.launch.local_ranks import RankDied, run_apart

PARTS = "device", "versions", "rates", "kernels", "attention", "training", "host"
_SECONDS_A_PART = 400

Facts = dict[str, Any]


class Setup(NamedTuple):
    """What every part is given."""

    #: As `--device`.
    device: Literal["auto", "cpu", "cuda"]
    #: Of this process under its launcher. It picks the GPU, or the share of the cores.
    place: Launch


class Findings(NamedTuple):
    """What one part has found, with its problems, which it logs as warnings, and its notes."""

    part: str
    #: None if the part failed.
    facts: Facts | None
    problems: list[str]
    notes: list[str]


def examine(setup: Setup) -> Iterator[Findings]:
    for part in PARTS:
        yield examine_part(part, setup)


def examine_part(part: str, setup: Setup) -> Findings:
    with tempfile.TemporaryDirectory(prefix="megatron-") as folder:
        file = Path(folder, "findings.json")
        try:
            run_apart(partial(_run_part, part, setup, file))
        except (RankDied, RankCrashed, UserError) as error:
            if part == "device" and type(error) is UserError:
                raise  # The device that was asked for is not there.
            is_late = isinstance(error, RankDied) and "SIGALRM" in str(error)
            cause = f"it did not end within {_SECONDS_A_PART} s." if is_late else str(error)
            return Findings(part, None, [cause], [])
        # JSON has no NaN or infinity.
        return Findings(*json.loads(file.read_text(), parse_constant=lambda _: None))


def _run_part(part: str, setup: Setup, file: Path, _: Launch) -> None:
    signal.alarm(_SECONDS_A_PART)
    heard = _Listener()
    log.addHandler(heard)
    log.setLevel(logging.INFO)
    log.propagate = False
    facts = importlib.import_module(f"megatron.doctor.{part}").examine(setup)
    # What any run says of its flags and its device is no problem.
    usual = facts.pop("notices", ())
    problems = [text for text in heard.warnings if text not in usual]
    file.write_text(json.dumps(Findings(part, facts, problems, heard.notes)))


class _Listener(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.warnings: list[str] = []
        self.notes: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        texts = self.warnings if record.levelno >= logging.WARNING else self.notes
        if (text := record.getMessage()) not in texts:
            texts.append(text)
