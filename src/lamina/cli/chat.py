"""`lamina chat`."""

import sys
from collections.abc import Iterator

from lamina.cli import flags as shared
from lamina.cli.generate import open_engine
from lamina.cli.parser import Parser
from lamina.cli.terminal import write
from lamina.config import Settings
from lamina.errors import UsageError


def add_flags(parser: Parser) -> None:
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="a turn of yours; may be repeated")
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    shared.add_model_flags(parser)
    shared.add_option_flags(parser, without=["output_logits", "valid_sequence_lengths", "num_return_sequences"])


def run(flags: shared.Flags) -> int:
    if not all(turn.strip() for turn in flags.get("prompt", [])):
        raise UsageError("the prompt is empty; give some text")
    engine = open_engine(shared.model_of(flags), Settings.of(shared.settings_of(flags)))
    options = shared.options_of(flags)
    beams = engine._options(None, options)[0].num_beams > 1
    messages = [{"role": "system", "content": flags["system"]}] if "system" in flags else []
    engine._text.conversation([*messages, {"role": "user", "content": "?"}])  # Refuse before the user has typed.
    group, typed = engine._pool.group, _typed_turns()
    for turn in flags.get("prompt") or iter(lambda: group.first(None if group.index else next(typed, None)), None):
        messages.append({"role": "user", "content": turn})
        answer = ""
        for piece in [engine.chat(messages, **options).text] if beams else engine.stream(messages, **options):
            write(piece)
            answer += piece
        write("\n")
        messages.append({"role": "assistant", "content": answer})
    return 0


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
        if turn := line.lstrip("\ufeff").strip():
            yield turn
