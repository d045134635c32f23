"""The draft model of `assistant_model`. It is an engine of its own, which each proposal asks for a few tokens."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

from lamina.cache import CacheShape
from lamina.config import Settings
from lamina.engine.draft_policy import DraftPolicy
from lamina.engine.graph_keys import StepOptions
from lamina.engine.loop import EngineLoop
from lamina.engine.options import Options
from lamina.engine.request import Call, Request, Sequence
from lamina.engine.speculation import Draft, WantsAnother, max_draft_length
from lamina.errors import UsageError
from lamina.loader.loaded_model import LoadedModel
from lamina.loader.open import open_model
from lamina.runner import ModelRunner

GREEDY = Options(logprobs=0)  # They are its confidence in each token.


class Assistant:
    """It has a cache and graphs of its own, so that an engine that lends its model stays free for other calls.

    Nothing is ever rolled back: prefix caching finds what the last proposal left, as far as it was accepted.
    """

    def __init__(self, source: Any, target: LoadedModel) -> None:
        """`source` is a hub id, a folder, or a `LoadedModel`. It reads no weights."""
        if isinstance(source, LoadedModel):
            draft = source
        else:
            inherited = {name: getattr(target.settings, name) for name in ("device", "mode", "threads", "token")}
            # On the native kernels, int8 drafts faster and nearly as well. No output depends on the draft.
            quant = "int8" if target.backend.is_host and target.backend.mode == "graph" else "none"
            draft = open_model(source, Settings.of(inherited | {"quant": quant, "parallel": "none"}))
        if not _have_one_vocabulary(draft, target):
            raise UsageError("assistant_model has another vocabulary; choose a smaller model with the same tokenizer")
        if not all(spec.can_roll_back for spec in draft.cache_layout.specs):
            raise UsageError(
                "assistant_model's recurrent layers are transformers' own, and cannot take back a draft; choose another"
            )
        self.source = source
        self.policy = DraftPolicy(is_timed=target.model.group.world_size == 1)
        self.weight_store = draft.weight_store
        self.loop = EngineLoop(
            replace(draft, settings=Settings.of({"max_snapshots": target.settings.max_snapshots}), calibration=None),
            ModelRunner(draft.model, draft.backend),
            lambda: draft.backend.free_memory_per_rank(target.model.group),  # The target's ranks must agree on it.
        )
        self._shared_vocab = min(target.model.vocab_size, draft.model.vocab_size)  # Tables may be padded differently.
        self._position_limit = draft.model.position_limit
        self._counter = itertools.count()

    def release_memory(self) -> None:
        self.loop.release_memory()

    def propose(self, requests: list[Request], wants_another: WantsAnother) -> list[Draft]:
        if not wants_another([[] for _ in requests]):
            return [Draft() for _ in requests]
        parents = {request.call for request in requests}
        min_shape = reduce(CacheShape.union, (parent.min_cache_shape for parent in parents))
        slots = sum(parent.cache_shape.num_slots for parent in parents)
        pages = sum(parent.cache_shape.num_pages for parent in parents)
        call = Call(GREEDY, StepOptions.of(GREEDY), replace(min_shape, num_slots=slots, max_pages=pages), min_shape)
        drafting = [self._draft_request(call, request) for request in requests]
        for request in drafting:
            if not request.is_paused:
                call.add(request)
        if call.waiting:
            self._run(call, lambda: wants_another([self._draft_of(own).confidences for own in drafting]))
        return [self._draft_of(own) for own in drafting]

    def _draft_of(self, request: Request) -> Draft:
        draft = Draft()
        for entry in itertools.takewhile(
            lambda entry: entry.token_id < self._shared_vocab, request.sequences[0].logprobs
        ):
            draft.tokens.append(entry.token_id)
            draft.confidences.append(math.exp(entry.logprob) if entry.logprob <= 0 else 0.0)  # NaN is 0.
        return draft

    def _run(self, call: Call, goes_on: Callable[[], bool]) -> None:
        """For no more steps than a draft takes, so that catching up on a long prompt is spread over proposals."""
        try:
            self.loop.add(call)
            for _ in range(call.cache_shape.max_draft_tokens):
                if not (self.loop.step() and goes_on()):
                    break
            self.loop.end(call)
        except BaseException as error:
            self.loop.reset(error)
            raise
        if not call.outputs.empty() and isinstance(failure := call.outputs.get(), BaseException):
            raise failure

    def _draft_request(self, call: Call, parent: Request) -> Request:
        tokens = parent.sequences[0].tokens[:]
        if max(tokens) >= self._shared_vocab:
            tokens = [token if token < self._shared_vocab else 0 for token in tokens]
        end = len(tokens) + max_draft_length(parent)
        if self._position_limit:
            end = min(end, self._position_limit)
        salt = parent.salt
        if not parent.call.options.reuse_prefix:  # It still finds its own earlier proposals.
            parent.draft_state = parent.draft_state or b"private %d;" % next(self._counter)
            salt = parent.draft_state
        return Request(call, 0, [Sequence(tokens)], parent.prompt_length, parent.max_length, salt, pause_length=end)


def _have_one_vocabulary(draft: LoadedModel, target: LoadedModel) -> bool:
    if draft.info.tokenizer and target.info.tokenizer:
        return draft.info.tokenizer.get_vocab() == target.info.tokenizer.get_vocab()
    return draft.model.vocab_size == target.model.vocab_size
