"""The `megatron` command. A subcommand is a module here with a `run(argv)`."""

import difflib
import importlib
import os
import sys
from collections.abc import Sequence

from megatron import __version__
from megatron._build import require_extension
from megatron.config.errors import RankCrashed, UserError, explain
from megatron.config.printable import printable

COMMANDS = {
    "demo": "Go from raw text to a trained checkpoint, showing each command",
    "doctor": "Check a GPU's kernels and measure its speed, for a plan or a bug report",
    "train-tokenizer": "Train a tokenizer on a corpus",
    "preprocess": "Turn a corpus into .bin and .idx files",
    "merge": "Join datasets, such as the shards of a job array",
    "plan": "Estimate a run's memory and speed, or search for a layout",
    "index": "Build a run's sample indexes ahead of it",
    "pretrain": "Train a GPT",
    "plot": "Draw the curves of one or several runs",
    "verify": "Check that a layout gives the gradients of one process",
    "bandwidth": "Measure the collectives between the ranks of a job",
    "samples": "Print the text that an iteration trains on",
    "convert": "Bring a model in from Hugging Face, or take one out",
    "generate": "Continue prompts with a trained model",
    "evaluate": "Measure a trained model's perplexity, or run tasks on it",
    "sft": "Fine-tune a model on conversations",
    "reward": "Train a reward model on preferences",
    "dpo": "Tune a model on preferences directly",
    "ppo": "Tune a model to please a reward model or a function",
    "grpo": "Tune a model on groups of answers that a function or a model judges",
    "rlhf": "Run sft, reward and ppo in turn",
    "inspect": "Describe and check a checkpoint or a dataset",
    "schedule": "Draw a pipeline schedule",
}
_INTERRUPTED, _READER_LEFT = 130, 141


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command line. A user's mistake ends in one message and no traceback."""
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_READER_LEFT)
    except (UserError, OSError) as error:
        sys.exit(printable(f"megatron: error: {explain(error)}"))
    except RankCrashed as error:
        sys.exit(printable(str(error)))
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _dispatch(argv: list[str]) -> None:
    # The deepspeed launcher and torch.distributed.launch put this flag before the command.
    if len(argv) > 1 and argv[0].startswith(("--local_rank=", "--local-rank=")):
        argv = [*argv[1:], argv[0]]
    command, *flags = argv or ["--help"]
    if command in ("-h", "--help"):
        print(_overview())
    elif command == "--version":
        print(f"megatron3d {__version__}")
    elif command in COMMANDS:
        require_extension()
        importlib.import_module(f"{__name__}.{command.replace('-', '_')}").run(flags)
    else:
        nearest = difflib.get_close_matches(command, COMMANDS, n=1)
        fix = f"Did you mean {nearest[0]}?" if nearest else f"Use one of: {', '.join(COMMANDS)}."
        raise UserError(f"there is no command {command!r}. {fix}")


def _overview() -> str:
    rows = "\n".join(f"  {name:<18}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: megatron COMMAND [FLAGS]\n\n{rows}\n\n`megatron COMMAND --help` lists its flags."
    )
