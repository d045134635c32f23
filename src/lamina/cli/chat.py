"""`lamina chat`."""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from lamina.cli import flags as common
from lamina.cli.generate import open_engine
from lamina.cli.parser import Parser
from lamina.cli.signals import go_on_after
from lamina.cli.terminal import print_message, write
from lamina.config import Settings
from lamina.errors import DoesNotFitError, UsageError

if TYPE_CHECKING:
    from lamina.engine.core import EngineCore

EXIT_COMMANDS = ("/exit", "/quit", "/bye")
HELP = "Ctrl-C stops an answer, Alt-Enter breaks a line, /clear forgets the conversation, /exit or Ctrl-D ends"


def add_flags(parser: Parser) -> None:
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="a turn of yours; may be repeated")
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    common.add_model_flags(parser)
    without = ["output_logits", "logprobs", "prompt_logprobs", "valid_sequence_lengths", "num_return_sequences"]
    common.add_option_flags(parser, without)


def run(flags: common.Flags) -> int:
    if not all(turn.strip() for turn in flags.get("prompt", [])):
        raise UsageError("the prompt is empty; give some text")
    core = open_engine(common.model_of(flags), Settings.of(common.settings_of(flags)))
    chat = Chat(core, common.options_of(flags), flags.get("system"))
    if "prompt" in flags:
        for turn in flags["prompt"]:
            chat.answer(turn)
    elif sys.stdin and sys.stdin.isatty() and core.group.world_size == 1:
        _converse(chat)
    else:
        lines = _input_lines()  # Rank 0 reads them, and every rank gets its turns.
        while turn := core.group.broadcast(next(lines, None) if core.group.rank == 0 else None):
            chat.answer(turn)
    return 0


class Chat:
    def __init__(self, core: "EngineCore", options: dict[str, Any], system: str | None) -> None:
        self._core = core
        self._options = options
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.clear()
        self._uses_beams = core.resolve_options(options).num_beams > 1
        # A missing or broken chat template is refused here, before the user has typed anything.
        core.template.encode([*self._opening, {"role": "user", "content": "?"}])

    def clear(self) -> None:
        self._messages = self._opening

    def answer(self, turn: str) -> None:
        """An interrupted answer stays in the conversation as far as it was shown."""
        messages = [*self._messages, {"role": "user", "content": turn}]
        answer = ""
        is_whole = False
        try:
            with closing(self._pieces(messages)) as pieces:
                for piece in pieces:
                    write(piece)
                    answer += piece
            is_whole = True
        finally:
            if answer or is_whole:
                self._messages = [*messages, {"role": "assistant", "content": answer}]
        write("\n")

    def _pieces(self, messages: list[dict[str, str]]) -> Generator[str, None, None]:
        if not self._uses_beams:
            return self._core.stream(messages, self._options)
        # The best beam is known only at the end, so it cannot be streamed.
        return (done.text for done in self._core.completions(self._core.plan_chat([messages], self._options)))


def _converse(chat: Chat) -> None:
    """At a terminal: with line editing, history, and a paste as one turn."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline())
    session: PromptSession[str] = PromptSession(
        "> ", prompt_continuation="  ", key_bindings=keys, output=create_output(sys.stderr)
    )
    print_message(HELP)
    while True:
        try:
            turn = session.prompt(handle_sigint=False).strip()
            if turn in EXIT_COMMANDS:
                return
            if turn == "/clear":
                chat.clear()
            elif turn == "/help":
                print_message(HELP)
            elif turn:
                chat.answer(turn)
        except EOFError:
            return
        except KeyboardInterrupt as interrupt:
            go_on_after(interrupt)
            print(file=sys.stderr)
        except (UsageError, DoesNotFitError) as error:  # such as a conversation that has grown too long
            print_message(f"{error}, or start again with /clear")


def _input_lines() -> Iterator[str]:
    while sys.stdin:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeDecodeError:
            raise UsageError(f"standard input is not {sys.stdin.encoding} text; convert it") from None
        turn = line.lstrip("\ufeff").strip()
        if not line or turn in EXIT_COMMANDS:
            return
        if turn:
            yield turn
