"""From the data flags of post-training to its streams."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from megatron.config.blends import SPLITS, Ingredient, Interval, Split, parse_split
from megatron.config.errors import UserError
from megatron.config.fields import flag_name
from megatron.config.notices import log
from megatron.config.plural import counted
from megatron.config.posttrain import PostTrainConfig
from megatron.config.records import IGNORED
from megatron.data.cache import IndexCache
from megatron.data.chat import Chat
from megatron.data.corpus import Corpus, Streams, Targets
from megatron.data.files import JSON, digest
from megatron.data.tokenizer import Tokenizer
from megatron.posttrain.forms import PLAIN, TOO_LONG, USELESS, Conversations, Form, Prompts
from megatron.posttrain.history import Bookmark, MixHistory, RecordHistory
from megatron.posttrain.showing import documents, excerpt
from megatron.posttrain.splits import StageSplitPart, bounds, examples_of
from megatron.posttrain.streams import Mix, Source, pack
from megatron.posttrain.tokenized import Reading, Tokenized, tokenized, training_chat
from megatron.training.resume import ResumePoint

#: The name of the stream of plain text that PPO mixes in.
TEXT = "unsup"
#: The share of a file that may have nothing to train on. Real data has a few equal pairs.
_MOST_USELESS = 0.25
_STORED_ORDER = "seed", "seq_length", "split"


class RecordCorpus(Corpus):
    """A post-training run's streams. `mixes` are those that training reads."""

    def __init__(
        self, streams: Streams, summary: list[str], past: RecordHistory, mixes: dict[str, Mix]
    ) -> None:
        super().__init__(streams, summary)
        self._record_history, self._mixes, self.text = past, mixes, mixes.get(TEXT)

    def history(self, consumed_train: int) -> JSON:
        past, train = self._record_history, self._mixes.get("train")
        samples = consumed_train * (train.width if train else 0)
        mixes = {name: mix.history(samples) for name, mix in self._mixes.items()}
        return replace(past, mixes=past.mixes | mixes).to_json()


@dataclass(frozen=True)
class Records:
    """Opens a post-training command's files as a corpus, encoding each record by `form`."""

    config: PostTrainConfig
    tokenizer: Tokenizer
    form: Form
    #: Examples in one sample of a stream.
    width: int = 1
    #: Files that go to training whole.
    unsplit: Sequence[Path] = ()
    #: Files of a second stream, on all of whose tokens the loss falls.
    texts: Sequence[Path] = ()
    #: How many times in a row training reads each example.
    repeats: int = 1

    def check_paths(self) -> None:
        data = self.config.data
        if not data.given_paths():
            raise UserError("no data given. Add --data-path FILE.jsonl.")
        groups = (group for split in SPLITS for group in data.groups(split).values())
        for path in *(each.prefix for each in itertools.chain(*groups)), *self.unsplit, *self.texts:
            if not path.is_file():
                raise UserError(f"{path} is not a file. Name a JSONL, JSON or Parquet file.")

    def corpus(self, targets: Targets, resume: ResumePoint) -> RecordCorpus:
        past = self._past(resume)
        if targets.train:
            past.require_order(self._order)
        streams: Streams = {split: {} for split in SPLITS}
        summary, mixes = [f"chats: {self._chat.name}"], dict[str, Mix]()
        told: set[Path] = set()
        for split, target in zip(SPLITS, targets, strict=True):
            for name, sources in self._groups(split, past.by_place) if target else ():
                if split == "train":
                    mix = self._mix(sources, target, past.mixes.get("train"), self.repeats)
                else:
                    mix = self._mix(sources, target, None)
                streams[split][name] = mix
                summary += mix.describe(name, told)
                if split == "train":
                    self._require_columns(sources)
                    mixes["train"] = mix
        if targets.train and not mixes:
            raise UserError("no records are left to train on. Check --split and --stage-split.")
        if targets.train and self.texts:
            text = replace(self, form=Conversations(self.config.batch.seq_length, True), width=1)
            sources = [text._source(path, None, past.by_place) for path in self.texts]
            mixes[TEXT] = text._mix(sources, targets.train * self.width, past.mixes.get(TEXT))
            summary += mixes[TEXT].describe(TEXT, told)
        if mixes:
            self._report_changes(mixes.values())
            is_prompt = isinstance(self.form, Prompts)
            first, *_ = documents(mixes["train"].some_row(), is_prompt)
            title = "a prompt" if is_prompt else "a row, with loss in [[ ]]"
            summary.append(f"{title}: {excerpt(first, self.tokenizer)}")
        return RecordCorpus(streams, summary, past, mixes)

    def samples_an_epoch(self, resume: ResumePoint) -> float:
        """The samples in one pass over the training files, whatever their weights."""
        groups = self._groups("train", self._past(resume).by_place)
        return (
            sum(len(each) for _, sources in groups for each in sources) * self.repeats / self.width
        )

    @cached_property
    def _chat(self) -> Chat:
        return training_chat(self.tokenizer)

    @property
    def _order(self) -> dict[str, JSON]:
        config, shares = self.config, self.config.records.stage_split
        return {
            "--seed": config.run.seed,
            "--seq-length": config.batch.seq_length,
            self.form.limit: self.form.longest,
            "--stage-split": shares and ",".join(f"{share:.6g}" for share in parse_split(shares)),
            "--generation-batches": self.width,
            "the chat template's digest": digest(self._chat.template)[:8],
        } | ({"--num-generations": self.repeats} if self.repeats > 1 else {})

    def _past(self, resume: ResumePoint) -> RecordHistory:
        if not (resume.checkpoint and resume.counters.iteration):
            return RecordHistory(self._order)
        if resume.data is not None and "mixes" in resume.data:
            return RecordHistory.from_json(resume.data)
        flags = resume.checkpoint.manifest.run["flags"]
        if flags.get("command") != self.config.command:  # It is only evaluated.
            return RecordHistory(self._order)
        # The first release kept no history, but its flags tell most of it.
        told = RecordHistory({flag_name(n): flags[n] for n in _STORED_ORDER})
        if not self.config.run.eval_only:
            told.require_order(self._order | {"--split": self.config.data.split})
        return RecordHistory(self._order, by_place=True)

    def _groups(self, split: Split, by_place: bool) -> Iterator[tuple[str, list[Source]]]:
        """A split's groups of sources by name, without those that have no record."""
        for name, ingredients in self.config.data.groups(split).items():
            is_weighted = any(each.weight is not None for each in ingredients)
            sources = [
                self._source(each, each.weight, by_place)
                for each in ingredients
                if each.weight != 0
            ]
            for path in self.unsplit if split == "train" else ():
                sources.append(self._source(path, 1 if is_weighted else None, by_place))
            if sources := list(filter(len, sources)):
                yield name, sources

    def _mix(
        self, sources: list[Source], items: int, past: MixHistory | None, repeats: int = 1
    ) -> Mix:
        sizes = items, self.width, self.config.batch.seq_length
        return Mix(sources, *sizes, self.config.run.seed, past or MixHistory(), repeats)

    def _source(self, part: Ingredient | Path, weight: float | None, by_place: bool) -> Source:
        """Tokenize a file, and select its examples. A bare path is taken whole."""
        config, form, wishes = self.config, self.form, self.config.records
        stage = None
        if isinstance(part, Ingredient) and wishes.stage_split:
            stage = StageSplitPart(parse_split(wishes.stage_split), config.stage, by_place)
        path, portion = (
            (part, Interval()) if isinstance(part, Path) else (part.prefix, part.portion)
        )
        reading = Reading(path, form, stage, wishes.skip_bad_lines, (*wishes.meanings().items(),))
        found = tokenized(reading, self._chat, IndexCache(config.data.data_cache_path).folder)
        self._check_dropped(path, found)
        examples = examples_of(found.lots, portion, by_place)
        is_packed = isinstance(form, Conversations)
        rows = pack(found.dataset.lengths[examples], form.longest) if is_packed else None
        bookmark = Bookmark(found.fingerprint, *bounds(portion))
        return Source(
            path,
            bookmark,
            weight,
            found.notes,
            found.mapped,
            found.dataset,
            examples,
            form.documents,
            rows,
            found.originals,
        )

    def _check_dropped(self, path: Path, found: Tokenized) -> None:
        """Refuse a file that loses many records or leaves --chat-template idle, unless allowed."""
        wishes = self.config.records
        of_file = f"of the {counted(found.records, 'record')} in {path}"
        too_long, useless = (
            {note: count for note, count in found.notes.items() if note.startswith(start)}
            for start in (TOO_LONG, USELESS)
        )
        if (lost := sum(too_long.values())) > wishes.max_cut_share * found.records:
            raise UserError(
                f"{lost:,} {of_file} would be cut or dropped at {self.form.longest:,} tokens. Set "
                f"{self.form.limit} yourself, or raise --max-cut-share."
            )
        if sum(useless.values()) > _MOST_USELESS * found.records and not wishes.skip_bad_lines:
            why, count = max(useless.items(), key=lambda each: each[1])
            raise UserError(
                f"{count:,} {of_file} would be {why}. Check it, or add --skip-bad-lines."
            )
        if self.config.tokenizer.chat_template and found.notes.get(PLAIN) == found.records:
            raise UserError(
                f"the prompts of {path} stand as they are, so --chat-template would not be "
                "trained. To make chats of them, add --columns instruction=prompt."
            )

    def _require_columns(self, sources: list[Source]) -> None:
        found = {name for each in sources for name in each.mapped}
        for name, meaning in self.config.records.meanings().items():
            if meaning != IGNORED and name not in found:
                raise UserError(
                    f"--columns names the field {name!r}, which no record has. Correct it."
                )

    def _report_changes(self, mixes: Iterable[Mix]) -> None:
        for change in filter(None, map(Mix.change, mixes)):
            if self.config.records.epochs:
                raise UserError(
                    f"--epochs cannot count the passes over changed data. {change} Restore the "
                    "data, or give the run's length in --train-iters."
                )
            log.warning(change)
