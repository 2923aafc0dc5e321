"""The flags of `megatron evaluate`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from megatron.config.errors import Problems, UserError
from megatron.config.fields import flag
from megatron.config.inference import ModelCommandConfig

WIKITEXT_STRIDE = 32


@dataclass(frozen=True, kw_only=True)
class EvaluateConfig(ModelCommandConfig):
    """Measure perplexity on a text, or run Megatron's or lm-evaluation-harness's tasks."""

    data_path: Path | None = flag("Prefix of the dataset to score.", None, metavar="PREFIX")
    text_file: Path | None = flag("A UTF-8 text file to score.", None)
    task: Literal["WIKITEXT103", "LAMBADA"] | None = flag(
        "A task of Megatron's papers, on --valid-data: word-level perplexity, or the accuracy of "
        "a passage's end.",
        None,
    )
    valid_data: Path | None = flag(
        "The file for --task, such as wiki.test.tokens or lambada_test.jsonl.", None
    )
    detokenizer: Literal["wikitext", "ptb", "none"] | None = flag(
        "How WIKITEXT103 undoes its file's spaces around punctuation. Unset: wikitext.", None
    )
    strict_lambada: bool = flag(
        "Have LAMBADA ask for the whole last word, as papers do, and not only its last token.",
        False,
    )
    tasks: tuple[str, ...] = flag(
        "Tasks of lm-evaluation-harness, by name or YAML file.",
        (),
        metavar="TASK",
        accumulates=True,
    )
    seq_length: int | None = flag(
        "Tokens in a window. Unset: the model's; for a text, up to 2048.", None, at_least=1
    )
    stride: int | None = flag(
        f"A window's step in tokens. Unset: half of it, or {WIKITEXT_STRIDE} for WIKITEXT103.",
        None,
        aliases=("--overlapping-eval",),
        at_least=1,
    )
    limit: int | None = flag(
        "Use only so many tokens of a text, words of WIKITEXT103, or documents of another task.",
        None,
        at_least=2,
    )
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

    @property
    def slides(self) -> bool:
        """Whether a window slides over one long text."""
        return not self.tasks and self.task != "LAMBADA"

    @classmethod
    def omissions(cls, flags: Mapping[str, Any]) -> list[str]:
        if flags.get("task") and not flags.get("valid_data"):
            return ["--task needs --valid-data FILE. For lm-evaluation-harness, write --tasks."]
        if flags.get("valid_data") and not flags.get("task"):
            instead = " in place of --tasks" if flags.get("tasks") else ""
            return [f"--valid-data needs --task WIKITEXT103 or --task LAMBADA{instead}."]
        return []

    def check(self) -> None:
        if problems := self.omissions(dict(self.flags())):
            raise Problems(*problems)
        sources = "data_path", "text_file", "task", "tasks"
        self.at_most_one(*sources)
        if not self.set_flags(*sources):
            raise UserError("say what to evaluate on: --data-path, --text-file, --task or --tasks.")

    def unused_flags(self) -> list[str]:
        unused = [] if self.tasks else ["num_fewshot", "include_path", "chat", "system"]
        unused += ["stride"] if not self.slides else []
        unused += ["detokenizer"] if self.task != "WIKITEXT103" else []
        unused += ["strict_lambada"] if self.task != "LAMBADA" else []
        return self.set_flags(*unused)
