"""Makes text from users' files safe to print on a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """The text with its control characters spelt out, since a terminal would obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
