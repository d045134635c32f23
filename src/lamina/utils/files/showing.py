"""Text from a user or a model, made safe to show."""

import re

# Control characters apart from tab and newline, and the marks that reverse the direction of what follows.
COMMANDING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


def printable(text: str) -> str:
    """With control characters spelt out, so that a name or a model's words cannot command the terminal."""
    return COMMANDING.sub(lambda match: f"\\x{ord(match[0]):02x}" if match[0] < "\xff" else ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Nor can it then pass for another row or message."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
