"""`lamina generate`."""

import json
import sys
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from lamina.cli import flags as common
from lamina.cli.parser import Parser
from lamina.cli.terminal import progress, write
from lamina.config import Settings
from lamina.errors import UsageError
from lamina.utils.files.prompts import Prompt
from lamina.utils.files.text import read_stream
from lamina.utils.startup import is_first_rank

if TYPE_CHECKING:
    from lamina.engine.completion import Completion
    from lamina.engine.core import EngineCore

LOGPROBS = ("logprobs", "prompt_logprobs")


def add_flags(parser: Parser) -> None:
    common.add_prompt_flags(parser)
    group = parser.add_argument_group("output")
    group.add_argument("--jsonl", action="store_true", help="print a line of JSON for each completion, as it is done")
    common.add_model_flags(parser)
    common.add_option_flags(parser, without=["output_logits"])


def run(flags: common.Flags) -> int:
    model = common.model_of(flags)
    settings = Settings.of(common.settings_of(flags))
    options = common.options_of(flags)
    for name in LOGPROBS:
        if name in options and not flags.get("jsonl"):
            raise UsageError(f"{common.flag_name(name)} needs --jsonl, which has a place for them")
    prompts = common.prompts_of(flags)
    if not prompts and (is_first_rank() or settings.parallel == "none"):
        prompts = [_read_standard_input()]
    core = open_engine(model, settings)
    prompts = core.group.broadcast(prompts)
    resolved = core.resolve_options(options)
    as_jsonl = flags.get("jsonl", False)
    is_one_sequence = len(prompts) == 1 and resolved.num_return_sequences == 1 and resolved.num_beams == 1
    if is_one_sequence and core.loaded.info.tokenizer and not as_jsonl:
        _stream(core, model, prompts, options)
    else:
        _print_completions(core, prompts, options, resolved.num_return_sequences, as_jsonl)
    return 0


def _stream(core: "EngineCore", model: str, prompts: list[Prompt], options: dict[str, Any]) -> None:
    pieces = core.stream(prompts, options)
    with progress() as show:
        show(f"loading {model}", 0)
        first_piece = next(pieces, "")
    write(first_piece)
    for piece in pieces:
        write(piece)
    write("\n")


def _print_completions(
    core: "EngineCore", prompts: list[Prompt], options: dict[str, Any], per_prompt: int, as_jsonl: bool
) -> None:
    total = len(prompts) * per_prompt
    with ExitStack() as progress_bar, closing(core.generate(prompts, options)) as completions:
        show = progress_bar.enter_context(progress())
        show(f"0 of {total}", 0)
        for number, completion in enumerate(completions, 1):
            if sys.stdout.isatty():  # The completions show the progress there, and a bar would garble them.
                progress_bar.close()
            else:
                show(f"{number} of {total}", number / total)
            prompt = prompts[(number - 1) // per_prompt]
            if as_jsonl:
                write(_json_line(prompt, completion))
                continue
            heading = f"[{number}] {prompt!r:.200}\n" if total > 1 else ""
            text = completion.text if core.loaded.info.tokenizer else " ".join(map(str, completion.token_ids))
            end = "\n\n" if number < total else "\n"
            write(heading + text + end)


def open_engine(model: str, settings: Settings) -> "EngineCore":
    """Unlike `lamina.load`, it reads the weights only in the first call, so that a bad prompt is refused at once."""
    from lamina.engine.core import EngineCore
    from lamina.loader.open import open_model

    return EngineCore(open_model(model, settings, prefault=True))


def _read_standard_input() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("there is no prompt; give --prompt or --prompts-file, or pipe text in")
    return read_stream(sys.stdin.buffer, "standard input").removesuffix("\n")


def _json_line(prompt: Prompt, completion: "Completion") -> str:
    record: dict[str, Any] = {
        "prompt": prompt,
        "text": completion.text,
        "token_ids": completion.token_ids,
        "finish_reason": completion.finish_reason,
    }
    for name in LOGPROBS:
        if (entries := getattr(completion, name)) is not None:
            record[name] = [asdict(entry) for entry in entries]
    return json.dumps(record) + "\n"
