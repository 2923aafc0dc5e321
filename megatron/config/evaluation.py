"""The flags of `megatron evaluate`."""

from dataclasses import dataclass
from pathlib import Path

from megatron.config.errors import UserError
from megatron.config.fields import flag
from megatron.config.inference import ModelCommandConfig


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(ModelCommandConfig):
    """Measure loss and perplexity on a text, or run tasks of lm-evaluation-harness."""

    data_path: Path | None = flag("Prefix of the dataset to score.", None, metavar="PREFIX")
    text_file: Path | None = flag("A UTF-8 text file to score.", None)
    tasks: tuple[str, ...] = flag(
        "The harness's tasks, by name or YAML file.", (), metavar="TASK", accumulates=True
    )
    seq_length: int | None = flag(
        "Tokens in a window. Unset: the model's; for a text, up to 2048.", None, at_least=1
    )
    stride: int | None = flag("A window's step in tokens. Unset: half of it.", None, at_least=1)
    limit: int | None = flag("Use only so many tokens, or documents of a task.", None, at_least=2)
    num_fewshot: int | None = flag("Examples before a task's question.", None, at_least=0)
    chat: bool = flag(
        "Put a task's question in the chat template, with its examples as earlier turns.",
        False,
        aliases=("--apply-chat-template", "--apply_chat_template"),
    )
    system: str | None = flag(
        "An instruction before a task's question. With --chat, it is the system turn.",
        None,
        aliases=("--system-instruction", "--system_instruction"),
    )
    include_path: Path | None = flag("A folder with more tasks' YAML files.", None)
    micro_batch_size: int = flag("Windows to score at a time.", 1, at_least=1)
    json: bool = flag("Print the results as one JSON object.", False)

    def check(self) -> None:
        self.at_most_one("data_path", "text_file", "tasks")
        if not self.set_flags("data_path", "text_file", "tasks"):
            raise UserError("say what to evaluate on: --data-path, --text-file or --tasks.")

    def unused_flags(self) -> list[str]:
        of_tasks = "num_fewshot", "include_path", "chat", "system"
        return self.set_flags("stride") if self.tasks else self.set_flags(*of_tasks)
