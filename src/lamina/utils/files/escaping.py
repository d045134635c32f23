"""Makes text from a user or a model safe to print."""

import re

# Control characters apart from tab and newline, and the bidirectional overrides.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")
TABS_AND_LINE_BREAKS = str.maketrans({"\t": r"\t", "\n": r"\n", "\u2028": r"\u2028", "\u2029": r"\u2029"})


def printable(text: str) -> str:
    """Escapes control characters, so that the text cannot send commands to a terminal."""
    return CONTROL_CHARACTERS.sub(_escape, text)


def one_line(text: str) -> str:
    """Also escapes tabs and line breaks, so that the text cannot pass for another row or message."""
    return printable(text).translate(TABS_AND_LINE_BREAKS)


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code <= 0xFF else f"\\u{code:04x}"
