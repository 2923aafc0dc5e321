"""LAMBADA's accuracy: how often a model's likeliest tokens are the end of a passage."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import ClassVar, NamedTuple

from megatron.config.errors import UserError
from megatron.config.evaluation import EvaluateConfig
from megatron.config.notices import log
from megatron.data.text.chunks import Chunk, find_key, read_batches
from megatron.data.text.documents import BadRecordError, json_object
from megatron.data.text.inputs import records_file
from megatron.data.tokenizer import Tokenizer
from megatron.inference.scoring import Scorer, Span
from megatron.inference.zero_shot.task import Result, with_progress


class Passage(NamedTuple):
    """A record's text, and where a message says that it is."""

    text: str
    place: str


@dataclass(frozen=True)
class Lambada:
    """Passages whose last token is asked for or, if strict, all tokens of the last word."""

    notices: ClassVar[tuple[str, ...]] = ()

    passages: list[Passage]
    is_strict: bool

    @classmethod
    def read(cls, config: EvaluateConfig) -> "Lambada":
        assert config.valid_data
        chunks = chain.from_iterable(read_batches([records_file(config.valid_data)], ()))
        passages = list(islice(chain.from_iterable(map(_passages, chunks)), config.limit))
        if not passages:
            raise UserError(f"{config.valid_data} holds no passage. Give lambada_test.jsonl.")
        for text, place in passages if config.strict_lambada else ():
            if len(text.split(maxsplit=1)) < 2:
                raise UserError(f"{place} has no word before its last. Remove it.")
        return cls(passages, config.strict_lambada)

    def run(self, scorer: Scorer, tokenizer: Tokenizer, length: int) -> Result:
        spans = [self._span(passage, tokenizer, length) for passage in self.passages]
        spans.sort(key=lambda span: -len(span.ids))  # A batch then has little padding.
        total = len(spans)
        if shortened := sum(len(span.ids) > length + 1 for span in spans):
            log.warning(
                f"Passages that lose their start to fit the window: {shortened:,} of {total:,}. "
                f"The longest needs --seq-length {len(spans[0].ids) - 1}."
            )
        scores = scorer.scores(Span(ids[-length - 1 :], scored) for ids, scored in spans)
        correct = sum(score.is_greedy for score in with_progress(scores, total, "passages"))
        accuracy = correct / total
        figures = {
            "task": "LAMBADA",
            "accuracy": accuracy,
            "correct": correct,
            "passages": total,
            "shortened": shortened,
            "strict": self.is_strict,
            "window": length,
        }
        asked = "the whole last word" if self.is_strict else "the last token only"
        return Result(
            figures,
            f"accuracy {accuracy:.2%} | {correct:,} of {total:,} passages | {asked}",
            f"number correct: {correct:.4E} | total examples: {total:.4E} | "
            f"avg accuracy: {accuracy:.4E}",
        )

    def _span(self, passage: Passage, tokenizer: Tokenizer, length: int) -> Span:
        span = (last_word if self.is_strict else last_token)(passage.text, tokenizer)
        if not 0 < span.scored < len(span.ids):
            raise UserError(f"{passage.place} has too few tokens to predict its end. Remove it.")
        if span.scored > length:
            raise UserError(
                f"{passage.place} ends with a word of {span.scored:,} tokens, which is above "
                f"--seq-length {length}. Raise that."
            )
        return span


def last_token(text: str, tokenizer: Tokenizer) -> Span:
    return Span(tokenizer.marks[0] + tokenizer.encode_bare(text), 1)


def last_word(text: str, tokenizer: Tokenizer) -> Span:
    """One space stands before the word, whatever white space the text has there."""
    before, word = text.strip().rsplit(maxsplit=1)
    context, whole = map(tokenizer.encode_bare, (before, f"{before} {word}"))
    # SentencePiece would give the word on its own a second space, as the start of a text.
    has_seam = whole[: len(context)] == context
    answer = whole[len(context) :] if has_seam else tokenizer.encode_bare(f" {word}")
    return Span(tokenizer.marks[0] + context + answer, len(answer))


def _passages(chunk: Chunk) -> Iterator[Passage]:
    assert isinstance(chunk.content, bytes)
    for number, line in enumerate(chunk.content.splitlines()):
        place = chunk.locate(number)
        try:
            if (record := json_object(line)) is None:
                continue
            if not isinstance(text := record.get(find_key(record, "text") or "text"), str):
                raise BadRecordError("no text", "")
            text.encode()  # JSON can spell half a character, which no tokenizer takes.
        except UnicodeError:
            raise UserError(f"{place} is not UTF-8. Save the file as that.") from None
        except BadRecordError as error:
            raise UserError(
                f'{place}: {error.reason}. Each line must be one {{"text": "..."}}, as in '
                "lambada_test.jsonl."
            ) from None
        yield Passage(text, place)
