"""The errors that a user's input can cause, and warnings."""

import difflib
import logging
import reprlib
from collections.abc import Collection

GIB = 2**30

_logger = logging.getLogger("lamina")
_short = reprlib.Repr()
_short.maxstring = 80
_short.maxother = 80


class LaminaError(Exception):
    """Base of every error that a user's input can cause. The message names the cause and the remedy."""


class UsageError(LaminaError, ValueError):
    """An argument, option or prompt that cannot be used."""


class CheckpointError(LaminaError):
    """A model that cannot be found or read."""


class UnsupportedModelError(CheckpointError):
    """A family, or a feature of a config, that Lamina's own definitions lack."""


class FileError(LaminaError):
    """A file of the user's that cannot be read or written."""


class RankError(LaminaError):
    """Another process of the job has died, or does not answer."""


class DoesNotFitError(LaminaError):
    """A model or request that needs more memory than there is."""


def notice(message: str) -> None:
    """Warns through the `lamina` logger, which prints to standard error unless the program configures logging."""
    _logger.warning(message)


def suggestion(name: str, known: Collection[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, if any is near."""
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def brief(value: object) -> str:
    """A user's value, short enough to quote however large it is."""
    try:
        return _short.repr(value)[:100]
    except ValueError:  # Python refuses to write an integer of thousands of digits.
        return "a huge number"


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if len(lines) > 1 and lines[0].endswith(":"):
        return f"{lines[0]} {lines[1]}"
    return lines[0] if lines else type(error).__name__
