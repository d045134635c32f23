"""`lamina serve`."""

import gc
import re
import signal
from functools import partial
from typing import TYPE_CHECKING, Any

from lamina.cli import flags as common
from lamina.cli.flags import KEY_VARIABLE
from lamina.cli.parser import Parser, whole_number
from lamina.cli.terminal import print_message, progress
from lamina.config import Settings
from lamina.engine.options import SamplingParams
from lamina.errors import UsageError, notice
from lamina.server.limits import DEFAULT_MAX_REQUESTS
from lamina.utils.startup import has_other_ranks, is_first_rank

if TYPE_CHECKING:
    from lamina.api import Engine

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000
SPECULATION = {"prompt_lookup_num_tokens", "assistant_model", "num_assistant_tokens", "adaptive_speculation"}


def add_flags(parser: Parser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", metavar="ADDRESS", help=f"(default: {DEFAULT_HOST}, which is this machine alone)")
    add("--port", type=whole_number(0, 2**16 - 1), metavar="N", help=f"0 takes a free one (default: {DEFAULT_PORT})")
    add("--api-key", metavar="KEY", help=f"every route but /health then needs it (default: {KEY_VARIABLE})")
    add("--served-model-name", metavar="NAME", help="what clients call the model (default: MODEL)")
    help_text = f"running or queued; more get status 429 (default: {DEFAULT_MAX_REQUESTS})"
    add("--max-requests", type=whole_number(1), metavar="N", help=help_text)
    common.add_model_flags(parser)
    of_requests = SamplingParams.model_fields.keys() - SPECULATION
    common.add_option_flags(parser, without=[*of_requests, "valid_sequence_lengths"])


def run(flags: common.Flags) -> int:
    model = common.model_of(flags)
    settings = common.settings_of(flags)
    if Settings.of(settings).parallel == "none" and has_other_ranks():
        raise UsageError("with --parallel none the ranks share no model; start a server for each, without torchrun")
    if is_first_rank():
        _serve(model, settings, flags)
        return 0
    engine = _load(model, settings)
    for number in (signal.SIGINT, signal.SIGTERM):  # torchrun signals every rank, and rank 0 has answers to finish.
        signal.signal(number, signal.SIG_IGN)
    engine.follow()
    return 0


def _serve(model: str, settings: dict[str, Any], flags: common.Flags) -> None:
    from lamina.server.listener import Listener

    api_key = _api_key(flags)
    listener = Listener(flags.get("host", DEFAULT_HOST), flags.get("port", DEFAULT_PORT))
    if not (listener.is_loopback or api_key):
        notice(f"warning: anybody who can reach {listener.url} can use it; set --api-key or {KEY_VARIABLE}")
    engine = _load(model, settings)
    from lamina.server.app import create_app
    from lamina.server.model import ServedModel

    options = common.options_of(flags)
    served = ServedModel(engine, flags.get("served_model_name", model), options)
    app = create_app(served, api_key, flags.get("max_requests", DEFAULT_MAX_REQUESTS))
    with engine.lead() as has_lost_a_rank:
        # A flag that cannot work fails now, and the first request finds a decode step recorded and timed.
        engine.generate([0], max_new_tokens=min(4, engine.context_length - 1), ignore_eos=True, **options)
        listener.serve(app, partial(_on_ready, served.name, listener.url), has_lost_a_rank)


def _on_ready(name: str, url: str) -> None:
    gc.freeze()  # Every stream would pause while a full collection walks the objects of PyTorch and transformers.
    print_message(f"serving {name} at {url}/v1")


def _load(model: str, settings: dict[str, Any]) -> "Engine":
    with progress() as show:
        show(f"loading {model}", 0)
        from lamina.api import load

        return load(model, **settings)


def _api_key(flags: common.Flags) -> str | None:
    """An empty one is usually a shell variable that was not set, and must not leave the server open."""
    key = common.api_key_of(flags)
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise UsageError(f"the API key is empty, or has a space or is not ASCII; correct --api-key or {KEY_VARIABLE}")
    return key
