"""From the data flags of post-training to its streams."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron.config.blends import SPLITS, Ingredient, parse_split
from megatron.config.errors import UserError
from megatron.config.plural import counted
from megatron.config.posttrain import PostTrainConfig
from megatron.data.cache import IndexCache
from megatron.data.chat import chat_format
from megatron.data.corpus import Corpus, Streams, Targets
from megatron.data.tokenizer import Tokenizer
from megatron.posttrain.records import Conversations, Form
from megatron.posttrain.streams import Mix, Source, pack, shuffled
from megatron.posttrain.tokenized import Reading, tokenized

#: Not --seed, so that held-out records stay held out in every run.
_SPLIT_SEED = 0


def check_paths(config: PostTrainConfig, more: Sequence[Path] = ()) -> None:
    if not config.data.given_paths():
        raise UserError("no data given. Add --data-path FILE.jsonl.")
    groups = (group for split in SPLITS for group in config.data.groups(split).values())
    for path in [*(each.prefix for each in itertools.chain(*groups)), *more]:
        if not path.is_file():
            raise UserError(f"{path} is not a file. Give the path of a JSONL file.")


@dataclass(frozen=True)
class Records:
    config: PostTrainConfig
    tokenizer: Tokenizer
    form: Form
    #: Examples in one sample of a stream.
    width: int = 1

    def corpus(self, targets: Targets, unsplit: Sequence[Path] = ()) -> Corpus:
        """`unsplit` files go to training whole."""
        streams: Streams = {split: {} for split in SPLITS}
        summary: list[str] = []
        for split, target in zip(SPLITS, targets, strict=True):
            for name, ingredients in self.config.data.groups(split).items() if target else ():
                whole = unsplit if split == "train" else ()
                if mix := self.mix(name, target, ingredients, whole, summary):
                    streams[split][name] = mix
        if targets.train and not streams["train"]:
            raise UserError("no records are left to train on. Check --split and --stage-split.")
        if self.config.run.eval_only and not (streams["valid"] or streams["test"]):
            raise UserError("there is no validation or test data. Give them a share of --split.")
        return Corpus(streams, summary)

    def mix(
        self,
        name: str,
        items: int,
        ingredients: Sequence[Ingredient],
        whole: Sequence[Path],
        summary: list[str],
    ) -> Mix | None:
        """Without weights, each file counts by its size."""
        is_weighted = any(each.weight is not None for each in ingredients)
        found = [
            (each.prefix, each.weight, self._source(each))
            for each in ingredients
            if each.weight != 0
        ]
        found += [(path, 1 if is_weighted else None, self._source(path)) for path in whole]
        if not (found := [each for each in found if len(each[2])]):
            return None
        mix = Mix(
            [source for *_, source in found],
            [weight or len(source) for _, weight, source in found],
            items=items,
            width=self.width,
            seq_length=self.config.batch.seq_length,
            seed=self.config.run.seed,
            cache=self._cache,
        )
        for (path, _, source), epochs in zip(found, mix.epochs(), strict=True):
            rows = "" if source.bounds is None else f" in {counted(len(source), 'row')}"
            notes = source.dataset.metadata["notes"].items() if name not in SPLITS[1:] else ()
            line = f"{name}: {counted(len(source.examples), 'example')}{rows} from {path.name}"
            line += f", {epochs:,.2f} epochs"
            summary.append(line + "".join(f"; {count:,} {what}" for what, count in notes))
        return mix

    @property
    def _cache(self) -> IndexCache:
        return IndexCache(self.config.data.data_cache_path)

    @property
    def _stage(self) -> tuple[tuple[float, ...], int] | None:
        shares = self.config.records.stage_split
        return None if shares is None else (tuple(parse_split(shares)), self.config.stage)

    def _source(self, part: Ingredient | Path) -> Source:
        config, form = self.config, self.form
        path = part if isinstance(part, Path) else part.prefix
        chat, skips = chat_format(self.tokenizer), config.records.skip_bad_lines
        share = None if isinstance(part, Path) else self._stage
        dataset = tokenized(Reading(path, form, share, skips), chat, self._cache.folder)
        examples = shuffled(len(dataset) // form.documents, _SPLIT_SEED)
        if isinstance(part, Ingredient):
            own = part.portion.documents(len(examples))
            examples = examples[own.start : own.stop]
        if not isinstance(form, Conversations):
            return Source(dataset, examples, form.documents)
        return Source(dataset, examples, 1, pack(dataset.lengths[examples], form.longest))
