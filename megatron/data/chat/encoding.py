"""From a chat's text to ids, and from places in that text to places among the ids."""

import bisect
import itertools
import re
from collections.abc import Sequence

from megatron.data.chat.jinja import TemplateRefuses
from megatron.data.files import JSON
from megatron.data.tokenizer import Tokenizer
from megatron.data.tokenizer.huggingface import HuggingFaceTokenizer


class Encoder:
    """Encodes a template's text. It adds no BOS or EOS, since the template writes them itself."""

    def __init__(self, tokenizer: Tokenizer, template: str = "") -> None:
        self._tokenizer = tokenizer
        #: The ids that the tokenizer puts before every text.
        self.first = tokenizer.marks[0]
        #: The ids of the tokens that give a chat its structure, by their text.
        self.control_ids = {tokenizer.decode([n]): n for n in (*self.first, tokenizer.eod)}
        # SentencePiece and Megatron's GPT-2 read their end token as text.
        self._reads_control = all(
            self._tokenizer.encode_bare(k) == [n] for k, n in self.control_ids.items()
        )
        #: The control tokens that the tokenizer calls special.
        self.special = set(self.control_ids)
        if isinstance(tokenizer, HuggingFaceTokenizer):
            for token in _control_tokens(tokenizer.full_definition(), template):
                self.control_ids[token["content"]] = token["id"]
                self.special |= {token["content"]} if token["special"] else set()
        longest_first = sorted(filter(None, self.control_ids), key=len, reverse=True)
        self.control = re.compile("|".join(map(re.escape, longest_first)))
        self._control_set = set(self.control_ids.values())

    def encode(self, text: str) -> list[int]:
        """A text's ids, in which each control token that the text spells becomes that token."""
        if self._reads_control:
            return self._tokenizer.encode_bare(text)
        first, *rest = re.split(f"({self.control.pattern})", text)
        ids = self._tokenizer.encode_bare(first)
        for token, following in zip(rest[::2], rest[1::2], strict=True):
            ids += [self.control_ids[token], *self._tokenizer.encode_bare(following)]
        return ids

    def locate(
        self, text: str, places: Sequence[int], literal: Sequence[range], guarded: set[str]
    ) -> tuple[list[int], list[int]]:
        """The text's ids, and for each place in order the first token that reaches beyond it.

        A `guarded` token that is spelt within a `literal` range stays text.
        """
        # Encoding the two sides of a cut apart keeps the tokenizer from seeing that token.
        cuts = sorted(
            match.start() + 1
            for span in literal
            for match in self.control.finditer(text, span.start, span.stop)
            if match[0] in guarded and len(match[0]) > 1
        )
        ids: list[int] = []
        found: list[int] = []
        for start, end in itertools.pairwise([0, *cuts, len(text)]):
            own = [place - start for place in places[len(found) : bisect.bisect(places, end)]]
            more, indexes = self._locate(text[start:end], own, is_continuation=start > 0)
            found += [len(ids) + index for index in indexes]
            ids += more
        return ids, found

    def _locate(
        self, text: str, places: list[int], is_continuation: bool
    ) -> tuple[list[int], list[int]]:
        """`locate` for one piece. Places are counted from the control token before them."""
        ids = self._continuation(text) if is_continuation else self.encode(text)
        matches = list(self.control.finditer(text))
        indexes = [index for index, each in enumerate(ids) if each in self._control_set]
        if [self.control_ids[match[0]] for match in matches] != [ids[n] for n in indexes]:
            raise TemplateRefuses(
                "the tokenizer does not read the control tokens as they are spelt"
            )
        ends, found = [match.end() for match in matches], []
        for place in places:
            if passed := bisect.bisect(ends, place):
                index = indexes[passed - 1]
                head = self.encode(text[matches[passed - 1].start() : place])
            else:
                index = 0
                head = (self._continuation if is_continuation else self.encode)(text[:place])
            found.append(index + _common_length(head, ids[index : index + len(head)]))
        return ids, found

    def _continuation(self, text: str) -> list[int]:
        """The ids of text in mid-sentence, without the space that some tokenizers put first."""
        lead, ids = self.encode("\n"), self.encode(f"\n{text}")
        return ids[len(lead) :] if ids[: len(lead)] == lead else self.encode(text)


def _control_tokens(definition: JSON, template: str) -> list[JSON]:
    """The special tokens and the template's own, but not the one for unknown characters."""
    model = definition["model"]
    return [
        token
        for token in definition.get("added_tokens") or ()
        if token["content"].strip() and (token["special"] or token["content"] in template)
        if token["content"] != model.get("unk_token") and token["id"] != model.get("unk_id")
    ]


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
