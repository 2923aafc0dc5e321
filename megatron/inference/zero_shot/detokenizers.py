"""The detokenizers, which undo the spaces that WikiText and the Penn Treebank put between words.

Published figures depend on each rule and on their order, so even the odd ones must stay.
"""

import re
from collections.abc import Callable, Mapping


def wikitext(text: str) -> str:
    text = text.replace("s '", "s'")
    text = re.sub(r"/' [0-9]/", "/'[0-9]/", text)
    text = _replaced(text, {f" @{mark}@ ": mark for mark in "-,."})
    text = _replaced(text, {f" {mark} ": f"{mark} " for mark in ":;.!?,"})
    for opening, closing in "()", "[]", "{}", '""', "''":
        text = _tightened(text, opening, closing)
    text = _replaced(text, {" ".join("=" * level): "=" * level for level in (4, 3, 2)})
    return _replaced(text, {" ° ": "°", " \n": "\n", "\n ": "\n", " N ": " 1 ", " 's": "'s"})


def ptb(text: str) -> str:
    text = _replaced(text, {" '": "'", " \n": "\n", "\n ": "\n", " n't": "n't"})
    return _replaced(text, {" N ": "1 ", "$ 1": "$1", "# 1": "#1"})


DETOKENIZERS: Mapping[str, Callable[[str], str]] = {"wikitext": wikitext, "ptb": ptb, "none": str}


def megatrons_choice(path: str) -> str | None:
    """The detokenizer that Megatron takes for a file. It fails on a path with none of its words."""
    by_word = {"ptb": "ptb", "wiki": "wikitext", "lambada": "none"}
    return next((name for word, name in by_word.items() if word in path), None)


def _replaced(text: str, rules: Mapping[str, str]) -> str:
    for old, new in rules.items():
        text = text.replace(old, new)
    return text


def _tightened(text: str, opening: str, closing: str) -> str:
    """Strips what lies between each opening mark and the next closing one, however far that is."""

    def tight(match: re.Match[str]) -> str:
        return opening + match[1].strip() + closing if match[2] else match[0]

    # A mark that is never closed matches too. Otherwise each would start a new search to the end.
    start, end = re.escape(opening), re.escape(closing)
    return re.sub(f"{start}([^{end}]*)({end})?", tight, text)
