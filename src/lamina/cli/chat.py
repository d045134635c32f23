"""`lamina chat`."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lamina.cli import flags as common
from lamina.cli.generate import open_engine
from lamina.cli.parser import Parser
from lamina.cli.terminal import write
from lamina.config import Settings
from lamina.errors import UsageError

if TYPE_CHECKING:
    from lamina.distributed.group import ProcessGroup


def add_flags(parser: Parser) -> None:
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="a turn of yours; may be repeated")
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    common.add_model_flags(parser)
    common.add_option_flags(parser, without=["output_logits", "valid_sequence_lengths", "num_return_sequences"])


def run(flags: common.Flags) -> int:
    if not all(turn.strip() for turn in flags.get("prompt", [])):
        raise UsageError("the prompt is empty; give some text")
    core = open_engine(common.model_of(flags), Settings.of(common.settings_of(flags)))
    options = common.options_of(flags)
    uses_beams = core.resolve_options(options).num_beams > 1
    messages = [{"role": "system", "content": flags["system"]}] if "system" in flags else []
    # A missing or broken chat template is refused here, before the user has typed anything.
    core.tokenizer.encode_chat([*messages, {"role": "user", "content": "?"}])
    turns = flags.get("prompt") or _broadcast_turns(core.group)
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        # The best beam is known only at the end, so it cannot be streamed.
        pieces = [core.chat(messages, options).text] if uses_beams else core.stream(messages, options)
        answer = ""
        for piece in pieces:
            write(piece)
            answer += piece
        write("\n")
        messages.append({"role": "assistant", "content": answer})
    return 0


def _broadcast_turns(group: "ProcessGroup") -> Iterator[str]:
    """Rank 0 reads standard input, and every rank gets its turns."""
    typed = _typed_turns()
    while True:
        turn = group.broadcast(next(typed, None) if group.rank == 0 else None)
        if turn is None:
            return
        yield turn


def _typed_turns() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError:
            raise UsageError(f"standard input is not {sys.stdin.encoding} text; convert it") from None
        if not line:
            return
        turn = line.lstrip("\ufeff").strip()
        if turn:
            yield turn
