"""The `lamina` command. Each subcommand's file imports PyTorch only when it runs, so that help is instant."""

import contextlib
import importlib
import logging
import os
import sys
from collections.abc import Sequence

import lamina
from lamina.cli.parser import Parser
from lamina.cli.terminal import NoticeHandler, printable
from lamina.errors import LaminaError, RankError
from lamina.startup import is_first_rank

COMMANDS = ("generate", "chat", "bench", "layers", "plan", "calibrate", "eval", "compare", "report")
LOST_RANK, BAD_INPUT, INTERRUPTED, CLOSED_PIPE = 1, 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    logger, handler = logging.getLogger("lamina"), NoticeHandler()
    logger.addHandler(handler if is_first_rank() else logging.NullHandler())
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except RankError as error:
        _fail(str(error))
        return LOST_RANK
    except LaminaError as error:  # On any rank: it may be the only one to find the fault.
        return _fail(str(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "can't allocate memory" not in str(error):  # PyTorch's way to say it
            raise
        return _fail("out of memory; ask for fewer tokens or rows, or a smaller format")
    except KeyboardInterrupt:
        print("\nlamina: interrupted", file=sys.stderr)
        return INTERRUPTED
    except OSError as error:
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return CLOSED_PIPE if isinstance(error, BrokenPipeError) else _fail(f"{error}; check the disk and the paths")
    finally:
        logger.removeHandler(handler)


def _dispatch(argv: list[str]) -> int:
    modules = {name: importlib.import_module(f"lamina.cli.{name}") for name in COMMANDS}
    if argv and argv[0] in modules:
        command = modules[argv[0]]
        parser = Parser(f"lamina {argv[0]}", command.__doc__, f"example:\n  {command.EXAMPLE}")
        command.add_flags(parser)
        return command.run(parser.read(argv[1:]))
    listing = "\n".join(
        f"  {name:<10} {module.__doc__}\n  {'':<10} {module.EXAMPLE}" for name, module in modules.items()
    )
    parser = Parser("lamina", "An LLM inference engine, and the benchmark that explains it.", f"commands:\n{listing}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see below; each has its own --help")
    parser.add_argument("--version", action="version", version=f"lamina {lamina.__version__}")
    parser.read(argv[:1] or ["--help"])
    return BAD_INPUT


def _fail(message: str) -> int:
    print(f"lamina: error: {printable(message)}", file=sys.stderr)
    return BAD_INPUT
