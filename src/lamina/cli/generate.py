"""`lamina generate`."""

import itertools
import json
import sys
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from lamina.cli import flags as shared
from lamina.cli.parser import Parser
from lamina.cli.terminal import progress, write
from lamina.config import Settings
from lamina.errors import UsageError
from lamina.utils.files.prompts import Prompt
from lamina.utils.files.text import read_stream
from lamina.utils.startup import is_first_rank

if TYPE_CHECKING:
    from lamina.api import Engine
    from lamina.engine.sequence import Completion


def add_flags(parser: Parser) -> None:
    shared.add_prompt_flags(parser)
    group = parser.add_argument_group("output")
    group.add_argument("--jsonl", action="store_true", help="print a line of JSON for each completion, as it is done")
    shared.add_model_flags(parser)
    shared.add_option_flags(parser, without=["output_logits"])


def run(flags: shared.Flags) -> int:
    model, settings, options = shared.model_of(flags), Settings.of(shared.settings_of(flags)), shared.options_of(flags)
    prompts = shared.prompts_of(flags) or [_standard_input() if is_first_rank() or settings.parallel == "none" else ""]
    engine = open_engine(model, settings)
    prompts = engine._pool.group.first(prompts)
    resolved = engine._options(None, options)[0]
    copies = resolved.num_return_sequences
    total = len(prompts) * copies
    if total == resolved.num_beams == 1 and engine.tokenizer and not flags.get("jsonl"):
        pieces = engine.stream(prompts, **options)
        with progress() as show:
            show(f"loading {model}", 0)
            first = next(pieces, "")
        for piece in itertools.chain([first], pieces):
            write(piece)
        write("\n")
        return 0
    with ExitStack() as bar, closing(engine._completions(prompts, None, options)) as completions:
        show = bar.enter_context(progress())
        show(f"0 of {total}", 0)
        for index, done in enumerate(completions):
            if sys.stdout.isatty():  # From the first on, the completions are their own progress.
                bar.close()
            else:
                show(f"{index + 1} of {total}", (index + 1) / total)
            prompt = prompts[index // copies]
            heading = f"[{index + 1}] {prompt!r:.200}\n" if total > 1 else ""
            text = done.text if engine.tokenizer else " ".join(map(str, done.token_ids))
            write(_as_json(prompt, done) if flags.get("jsonl") else f"{heading}{text}\n" + "\n" * (index + 1 < total))
    return 0


def open_engine(model: str, settings: Settings) -> "Engine":
    """Unlike `lamina.load`, it leaves the weights to the first call, so that a bad prompt is refused at once."""
    from lamina.api import Engine
    from lamina.loader.open import open_model

    return Engine(open_model(model, settings, loads_next=True))


def _standard_input() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("there is no prompt; give --prompt or --prompts-file, or pipe text in")
    return read_stream(sys.stdin.buffer, "standard input").removesuffix("\n")


def _as_json(prompt: Prompt, done: "Completion") -> str:
    record = {"prompt": prompt, "text": done.text, "token_ids": done.token_ids, "finish_reason": done.finish_reason}
    return json.dumps(record) + "\n"
