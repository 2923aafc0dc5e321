"""WikiText's word-level perplexity.

The model scores the detokenized text in its own tokens. The summed loss is then divided by the
words of the original, which makes models with different tokenizers comparable.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from megatron.config.errors import UserError
from megatron.config.evaluation import WIKITEXT_STRIDE, EvaluateConfig
from megatron.data.files import read_text
from megatron.data.tokenizer import Tokenizer
from megatron.inference.scoring import Ids, Scorer, Span
from megatron.inference.zero_shot.detokenizers import DETOKENIZERS, megatrons_choice
from megatron.inference.zero_shot.task import Result, with_progress

#: Megatron reports no perplexity above e to this power.
_HIGHEST_LOSS = 20
_UNUSUAL_LINE_END = re.compile(r"(?<! )\n|  \n|(?<!\n)\Z")


@dataclass(frozen=True)
class WikiText:
    """A detokenized text, and how many words its original has."""

    text: str
    words: int
    detokenizer: str
    stride: int | None
    notices: tuple[str, ...]

    @classmethod
    def read(cls, config: EvaluateConfig) -> "WikiText":
        path, name = config.valid_data, config.detokenizer or "wikitext"
        assert path
        original = read_text(path)
        notices = _about_line_ends(path, original)
        if not config.detokenizer and (theirs := megatrons_choice(str(path))) not in (name, None):
            notices += (
                f"The detokenizer is WikiText's. Megatron would go by the letters in {path}: for "
                f"its figure, add --detokenizer {theirs}.",
            )
        if config.limit:
            original = _first_words(original, config.limit)
        # Only a space parts words, so each of WikiText's line ends counts as one.
        if (words := original.strip().count(" ") + 1) < 2:
            raise UserError(f"{path} has no second word to predict. Give wiki.test.tokens.")
        return cls(DETOKENIZERS[name](original), words, name, config.stride, notices)

    def run(self, scorer: Scorer, tokenizer: Tokenizer, length: int) -> Result:
        ids = tokenizer.encode_arrays([self.text])[0]
        if (tokens := len(ids)) < 2:
            raise UserError("--valid-data has no second token to predict. Use a longer text.")
        stride = self.stride or min(WIKITEXT_STRIDE, length)
        scores = scorer.scores(overlapping_windows(ids, length, stride))
        scores = with_progress(scores, len(_starts(tokens, length, stride)), "windows")
        loss = -math.fsum(score.log_probability for score in scores) / (tokens - 1)
        ratio = (tokens - 1) / (self.words - 1)
        plain, adjusted = (math.exp(min(each, _HIGHEST_LOSS)) for each in (loss, loss * ratio))
        figures = {
            "task": "WIKITEXT103",
            "word_perplexity": adjusted,
            "perplexity": plain,
            "loss": loss,
            "token_ratio": ratio,
            "words": self.words,
            "tokens": tokens,
            "window": length,
            "stride": stride,
            "detokenizer": self.detokenizer,
        }
        return Result(
            figures,
            f"word perplexity {adjusted:.4f} | {self.words:,} words, {tokens:,} tokens | "
            f"window {length:,}, stride {stride:,} | detokenizer {self.detokenizer}",
            f"avg loss: {loss:.4E} | ppl: {plain:.4E} | adjusted ppl: {adjusted:.4E} | "
            f"token ratio: {ratio} |",
        )


def overlapping_windows(ids: Ids, length: int, stride: int) -> Iterator[Span]:
    """Megatron's windows. Unlike `scoring.windows`, the last does not move back to be full."""
    done = 1
    for start in _starts(len(ids), length, stride):
        end = min(len(ids), start + length + 1)
        yield Span(ids[start:end], end - done)
        done = end


def _starts(tokens: int, length: int, stride: int) -> range:
    return range(0, max(0, tokens - 1 - length) + stride, stride)


def _first_words(text: str, count: int) -> str:
    *words, rest = text.lstrip().split(" ", count)
    return text[: -len(rest) - 1] if len(words) == count else text


def _about_line_ends(path: Path, text: str) -> tuple[str, ...]:
    """Editors trim and add white space, which changes the counts of both words and tokens."""
    if not (odd := _UNUSUAL_LINE_END.search(text)):
        return ()
    line = text.count("\n", 0, odd.start()) + 1
    return (
        f"{path}:{line} does not end with one space and a line break, as WikiText's lines do. "
        "White space counts, so for a figure to compare with papers, use the file as published.",
    )
