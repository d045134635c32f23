"""argparse, with flags spelt either way and errors in one line."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from lamina.errors import UsageError, suggestion

TRUTH = {"true": True, "false": False}


class Parser(argparse.ArgumentParser):
    """`read` returns only what was typed, so that a default never hides a config's own value."""

    def __init__(self, prog: str, description: str | None, epilog: str, operands: str = "MODEL") -> None:
        super().__init__(
            prog,
            usage=f"%(prog)s {operands} [flags]",
            description=description,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self.register("type", Path, user_path)

    def read(self, argv: Sequence[str]) -> dict[str, Any]:
        return vars(self.parse_intermixed_args(self._normalised(list(argv))))

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        sys.stdout.flush()  # after the help, while a closed pipe can still be handled
        super().exit(status, message)

    def _normalised(self, words: list[str]) -> list[str]:
        """Underscores become hyphens, and `--switch false` becomes `--no-switch`."""
        flags, result = self._option_string_actions, []
        while words and words[0] != "--":
            word = words.pop(0)
            name, equals, value = word.partition("=")
            if not name.startswith("--") or " " in name:
                result.append(word)
                continue
            flag = name.replace("_", "-")
            if flag not in flags:
                raise UsageError(f"unknown flag {name}{suggestion(flag, flags) or f'; see `{self.prog} --help`'}")
            if isinstance(flags[flag], argparse.BooleanOptionalAction) and not flag.startswith("--no-"):
                if not equals and words and words[0].lower() in TRUTH:
                    equals, value = "=", words.pop(0)
                if value.lower() in TRUTH:
                    flag, equals, value = flag if TRUTH[value.lower()] else f"--no-{flag[2:]}", "", ""
            result.append(flag + equals + value)
        return result + words


def user_path(text: str) -> Path:
    """The shell leaves a ~ alone in `--flag=~/file` and in a YAML file."""
    if not text.strip() or "\0" in text:
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a file's name")
    return Path(os.path.expanduser(text))  # noqa: PTH111  Path's own raises for a name like ~$book.csv.


def whole_number(least: int, most: int = 2**30) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if least <= int(text) <= most:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a whole number from {least} to {most:,}")

    return parse


def comma_list(item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def parse(text: str) -> list[Any]:
        return [item(part.strip()) for part in text.strip(" []").removesuffix(",").split(",")]

    parse.__name__ = "list"  # argparse names the type in its message.
    return parse


def positive_number(text: str) -> float:
    try:
        if 0 < float(text) < 1e30:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r:.40} is not a positive number")


def one_of(*choices: str) -> Callable[[str], str]:
    """In any letter case."""

    def parse(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.strip().lower():
                return choice
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not one of {', '.join(choices)}")

    return parse
