"""Cuts one JSON array into its elements, without holding more of it than the longest."""

import io
import json
import re
from collections.abc import Iterator
from typing import TextIO

_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[\s*[{\]]")
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


class ArrayFault(Exception):
    """A malformed array. The message completes the sentence "At record N, ..."."""


def starts_an_array(stream: io.BufferedIOBase) -> bool:
    """Whether the stream starts with a JSON array of objects. This consumes no bytes."""
    return bool(_START.match(stream.peek(64)))  # type: ignore[attr-defined]


def array_elements(stream: io.BufferedIOBase, step: int, longest: int) -> Iterator[list[bytes]]:
    """Yield the array's elements, each as one line, in lists of about `step` bytes."""
    # Bytes that are not UTF-8 pass here, so that the parser can name their record.
    with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as source:  # type: ignore[type-var]
        yield from _elements(source, step, longest)


def _elements(source: TextIO, step: int, longest: int) -> Iterator[list[bytes]]:
    text, has_ended = source.read(step).lstrip().removeprefix("["), False
    while not has_ended:
        elements, used, has_ended, fault = _whole_elements(text)
        yield from [elements] * bool(elements)
        text = text[used:]
        if len(text) > longest:
            raise ArrayFault(f"{fault}, or a record has over {longest >> 20} MiB")
        # Doubling keeps the time for one long element linear.
        more = source.read(max(step, len(text)))
        if not (more or has_ended):
            raise ArrayFault(fault)
        text += more
    while text:
        if not text.isspace():
            raise ArrayFault("more follows the array's end")
        text = source.read(step)


def _whole_elements(text: str) -> tuple[list[bytes], int, bool, str]:
    """The whole elements at the start of `text`.

    Also returns where they end, whether the array ends there, and why the next is not whole.
    """
    elements: list[bytes] = []
    used = 0
    while not text.startswith("]", start := _after_space(text, used)):
        try:
            end = _DECODER.raw_decode(text, start)[1]
        except (ValueError, RecursionError) as error:
            return elements, used, False, f"the JSON is invalid ({getattr(error, 'msg', 'depth')})"
        if not text.startswith((",", "]"), after := _after_space(text, end)):
            return elements, used, False, "a comma or the closing bracket is missing"
        # A JSON string cannot hold a line end, so every line end is mere space.
        elements.append(text[start:end].replace("\n", " ").encode(errors="surrogateescape"))
        used = after + text.startswith(",", after)
    return elements, start + 1, True, ""


def _after_space(text: str, start: int) -> int:
    match = _SPACE.match(text, start)
    return match.end() if match else start
