"""The `lamina` command. Each subcommand's file imports PyTorch only when it runs, so that help is instant."""

import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import lamina
from lamina.cli.commands import COMMANDS
from lamina.cli.parser import Parser
from lamina.cli.signals import caught_signals
from lamina.cli.terminal import NoticeHandler, discard, tell
from lamina.errors import LaminaError, RankError, UsageError, suggestion
from lamina.utils.startup import is_first_rank

LOST_RANK, BAD_INPUT, SIGNALLED = 1, 2, 128  # A shell adds the signal's number to the last.
OUT_OF_MEMORY = ("can't allocate memory", "out of memory")  # as PyTorch says it on a CPU and on a GPU
_NAMES = ", ".join(COMMANDS)


def main(argv: Sequence[str] | None = None) -> int:
    with caught_signals() as caught:
        try:
            return _run(list(sys.argv[1:] if argv is None else argv))
        except BaseException as error:  # A library that is interrupted as it is imported may raise something else.
            if not (caught or isinstance(error, KeyboardInterrupt)):
                raise
            number = caught[0] if caught else signal.SIGINT
            tell("interrupted" if number == signal.SIGINT else "terminated", fresh_line=True)
            return SIGNALLED + number


def _run(argv: list[str]) -> int:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # The shell closed it.
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
    logger, handler = logging.getLogger("lamina"), NoticeHandler()
    logger.addHandler(handler if is_first_rank() else logging.NullHandler())
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        status = _dispatch(argv)
        sys.stdout.flush()
        return status
    except RankError as error:
        _fail(str(error))
        return LOST_RANK
    except LaminaError as error:  # On any rank: it may be the only one to find the fault.
        return _fail(str(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(words in str(error) for words in OUT_OF_MEMORY):
            raise
        return _fail("out of memory; ask for fewer tokens or rows, or a smaller format")
    except OSError as error:
        discard(sys.stdout)
        if isinstance(error, BrokenPipeError):
            return SIGNALLED + signal.SIGPIPE
        return _fail(f"{error}; check the disk and the paths")
    finally:
        logger.removeHandler(handler)


def _dispatch(argv: list[str]) -> int:
    if argv[:1] == ["help"]:
        argv = [*argv[1:2], "--help"]
    name = argv[0] if argv else "--help"
    if name in COMMANDS:
        about, module = COMMANDS[name], importlib.import_module(f"lamina.cli.{name}")
        parser = Parser(f"lamina {name}", about.summary, f"example:\n  {about.example}", about.operands)
        module.add_flags(parser)
        return module.run(parser.read(argv[1:]))
    if not name.startswith("-"):
        raise UsageError(f"unknown command {name}{suggestion(name, COMMANDS) or f'; use one of {_NAMES}'}")
    listing = "\n".join(f"  {own:<10} {about.summary}\n  {'':<10} {about.example}" for own, about in COMMANDS.items())
    summary = "An LLM inference engine, and the benchmark that explains it."
    parser = Parser("lamina", summary, f"commands, each with its own --help:\n{listing}", "COMMAND")
    parser.add_argument("--version", action="version", version=f"lamina {lamina.__version__}")
    parser.read([name])
    raise UsageError(f"give a command: {_NAMES}")


def _fail(message: str) -> int:
    tell(f"error: {message}")
    return BAD_INPUT
