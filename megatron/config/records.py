"""How post-training reads its records."""

from dataclasses import dataclass

from megatron.config.blends import parse_split
from megatron.config.errors import UserError
from megatron.config.fields import Config, flag

#: Each meaning that a record's field can have, with the other field names that have it.
COLUMNS: dict[str, tuple[str, ...]] = {
    "messages": ("conversations", "conversation"),
    "prompt": (),
    "instruction": ("question", "query"),
    "input": ("context",),
    "history": (),
    "system": ("system_prompt",),
    "tools": ("functions",),
    "chat_template_kwargs": (),
    "completion": ("response", "output", "answer"),
    "chosen": (),
    "rejected": (),
    "text": (),
    "weight": (),
    "label": (),
}
#: The meaning by which --columns has a field ignored.
IGNORED = "ignore"


@dataclass(frozen=True, kw_only=True)
class RecordsConfig(Config):
    """Records. --data-path takes JSONL, JSON or Parquet files, also as a.jsonl:0.2,b.jsonl:0.5."""

    columns: tuple[str, ...] = flag(
        "Read fields that have other names, as in instruction=problem completion=solution.",
        (),
        metavar="MEANING=NAME",
        accumulates=True,
    )
    epochs: float | None = flag(
        "The run's length in passes over the training records, in place of --train-iters.",
        None,
        above=0,
        at_most=10**6,
    )
    stage_split: str | None = flag(
        "Shares of each file for SFT, the reward model or DPO, and PPO, as in 2,4,4. Unset: all.",
        None,
    )
    max_cut_share: float = flag(
        "Refuse a file if more than this share of its records is too long. 1 if you set the "
        "length.",
        0.05,
        at_least=0,
        at_most=1,
    )
    skip_bad_lines: bool = flag("Count faulty records, and go on without them.", False)

    def meanings(self) -> dict[str, str]:
        """The meaning of each field that --columns names, by the field's name in lower case."""
        meanings: dict[str, str] = {}
        for entry in (entry for word in self.columns for entry in word.split(",") if entry):
            meaning, _, name = (part.strip().lower() for part in entry.partition("="))
            if meaning not in (*COLUMNS, IGNORED) or not name:
                raise UserError(
                    f"--columns has {entry!r}. Write MEANING=NAME, where NAME is the field's and "
                    f"MEANING is one of {', '.join(COLUMNS)} or {IGNORED}."
                )
            if name in meanings or (meaning != IGNORED and meaning in meanings.values()):
                raise UserError(f"--columns has {meaning!r} or {name!r} twice. Keep one.")
            meanings[name] = meaning
        return meanings

    def check(self) -> None:
        self.meanings()
        if self.stage_split is not None:
            try:
                parse_split(self.stage_split)
            except UserError as error:
                raise UserError(str(error).replace("--split", "--stage-split")) from None
