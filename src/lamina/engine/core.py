"""The engine behind `lamina.Engine`, the commands and the benchmarks. None of it is public."""

import secrets
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lamina.cache import CacheShape, KVCacheManager
from lamina.engine.assistant import Assistant
from lamina.engine.beams import beam_search
from lamina.engine.detokenizer import IncrementalDetokenizer
from lamina.engine.loop import GenerationLoop
from lamina.engine.options import Options
from lamina.engine.planning import LOGIT_BYTES, CallPlan, length_limit, make_requests, plan_cache
from lamina.engine.request import Completion, Request
from lamina.engine.resolve import Capabilities, resolve
from lamina.engine.speculation import Drafter, DraftModel, PromptLookup
from lamina.engine.step_executor import StepExecutor
from lamina.engine.tokenizer import Tokenizer, is_conversation
from lamina.errors import RankError, UsageError, notice
from lamina.loader.loaded_model import LoadedModel
from lamina.runner import ModelRunner
from lamina.utils import host

OptionValues = Mapping[str, Any]


@dataclass(frozen=True)
class Stats:
    weight_bytes: int
    cache_bytes: int  # allocated now
    cache_allocations: int  # since loading
    graphs_recorded: int  # since loading


class EngineCore:
    """Calls from several threads take turns. Each has `options` of its own, which override those of a `config`."""

    def __init__(self, loaded: LoadedModel, runner: ModelRunner | None = None) -> None:
        """Reads no weights: the first call does, after it has checked its arguments."""
        self.loaded = loaded
        self.group = loaded.model.group
        self.tokenizer = Tokenizer(loaded.info.tokenizer, loaded.model.vocab_size)
        self.runner = runner or ModelRunner(loaded.model, loaded.backend)
        self.cache_manager = KVCacheManager(
            loaded.cache_layout, loaded.free_memory, loaded.settings.max_batch_size, loaded.settings.max_cache_len
        )
        self.assistant: Assistant | None = None
        self._capabilities = Capabilities(
            can_capture=self.runner.can_capture,
            pads_batches=self.runner.backend.pads_batches,
            has_tiled_attention=self.runner.backend.has_tiled_attention,
            written_in_ops=loaded.model.written_in_ops,
            has_rope=loaded.model.has_rope,
        )
        self._lock = threading.RLock()
        self._noticed: set[str] = set()

    @property
    def stats(self) -> Stats:
        manager = self.cache_manager
        return Stats(self.loaded.weight_store.nbytes, manager.nbytes, manager.allocations, self.runner.graphs_recorded)

    def load(self) -> None:
        """Reads the weights now, and allocates the cache if its size is fixed."""
        manager = self.cache_manager
        store = self.loaded.weight_store
        with self._exclusive():
            if not (manager.max_slots and manager.max_length):
                store.load()
                return
            shape = CacheShape(manager.max_slots, manager.max_length)
            what = f"the model with a cache of {shape.num_slots} x {shape.capacity} tokens"
            needed = store.pending_bytes + manager.layout.device_bytes(shape)
            self.runner.backend.require_memory(what, needed, "lower max_batch_size or max_cache_len")
            store.load()
            manager.reserve(shape)

    def release_memory(self) -> None:
        """Frees the cache, its graphs and the scratch memory."""
        self.cache_manager.release()
        self.runner.backend.release_scratch()
        if self.assistant:
            self.assistant.cache_manager.release()

    def resolve_options(self, options: OptionValues, config: OptionValues | None = None) -> Options:
        return self._resolve(options, config)[0]

    def plan(self, prompts: Any, options: OptionValues, config: OptionValues | None = None) -> CallPlan:
        """Checks and sizes a call without running it."""
        with self._exclusive():
            return self._plan(lambda lengths: self.tokenizer.encode_prompts(prompts, lengths), options, config)

    def generate(
        self, prompts: Any, options: OptionValues, config: OptionValues | None = None
    ) -> Generator[Completion, None, None]:
        """In order, each as soon as it and those before it are done. It holds the engine until it is closed."""
        started = time.perf_counter()
        with self._exclusive():
            plan = self.plan(prompts, options, config)
            if not plan.requests:
                return
            with self._running(plan.options, plan.cache_shape) as steps:
                if plan.options.num_beams > 1:
                    for request in beam_search(steps, plan.requests, plan.max_running, self.tokenizer):
                        yield self._completion(request, plan, started)
                    return
                with closing(self._loop(plan, steps)) as loop:
                    for request in plan.requests:
                        while not request.finish_reason:
                            next(loop)
                        yield self._completion(request, plan, started)

    def chat(self, messages: Any, options: OptionValues, config: OptionValues | None = None) -> Completion:
        with self._exclusive():
            if self.resolve_options(options, config).num_return_sequences > 1:
                raise UsageError("chat returns one completion; drop num_return_sequences, or use generate")
            [completion] = self.generate([self.tokenizer.encode_chat(messages)], options, config)
            return completion

    def stream(
        self, prompt: Any, options: OptionValues, config: OptionValues | None = None
    ) -> Generator[str, None, None]:
        """Checks its arguments at once, and generates as the pieces are asked for."""

        def encode(lengths: tuple[int, ...] | None) -> list[list[int]]:
            prompts = [self.tokenizer.encode_chat(prompt)] if is_conversation(prompt) else prompt
            return self.tokenizer.encode_prompts(prompts, lengths)

        with self._exclusive():
            self.tokenizer.require("stream")
            plan = self._plan(encode, options, config)
        if len(plan.requests) != 1 or plan.options.num_beams > 1:
            raise UsageError("stream follows one text; use generate for several prompts, sequences or beams")
        return self._stream_pieces(plan)

    def logits(self, token_ids: Any) -> Tensor:
        with self._exclusive():
            prompts = self.tokenizer.encode_prompts(token_ids)
            if len(prompts) != 1:
                raise UsageError(f"logits takes one list of token ids, not {len(prompts)}")
            length = len(prompts[0])
            limit, limit_name = length_limit(self.loaded.model, self.cache_manager)
            if length > limit:
                raise UsageError(f"{length} tokens are too many: {limit_name} is {limit}; shorten the input")
            vocab_size = self.loaded.model.vocab_size
            with self._prefilling(prompts[0], LOGIT_BYTES * length * vocab_size) as (steps, request):
                owners = self.cache_manager.owners
                slots = range(steps.cache.shape.num_slots)
                # Evict the shortest cached prefix, and a paused stream's only if there is no other.
                slot = min(slots, key=lambda slot: (slot in owners, steps.num_computed_tokens(slot)))
                owners.pop(slot, None)
                steps.cache.truncate(slot, 0)
                logits = torch.empty(length, vocab_size, dtype=torch.float32)
                filled = 0
                for _, chunk in steps.prefill({slot: request}, all_logits=True):
                    logits[filled : filled + len(chunk)] = chunk
                    filled += len(chunk)
                return logits

    def prefill(self, token_ids: list[int]) -> None:
        """Runs tokens through the model and generates nothing, for calibration to observe."""
        with self._exclusive(), self._prefilling(token_ids) as (steps, request):
            steps.cache.reset()
            list(steps.prefill({0: request}))

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock, host.torch_threads(self.runner.backend.threads):
            yield

    def _resolve(self, options: OptionValues, config: OptionValues | None) -> tuple[Options, dict[str, str]]:
        return resolve(options, config or {}, self.loaded.info.generation_defaults, self._capabilities)

    def _plan(
        self,
        encode: Callable[[tuple[int, ...] | None], list[list[int]]],  # Takes valid_sequence_lengths.
        given: OptionValues,
        config: OptionValues | None,
    ) -> CallPlan:
        options, inactive = self._resolve(given, config)
        if options.do_sample and options.seed is None and self.group.world_size > 1:
            options = options.model_copy(update={"seed": self.group.broadcast(secrets.randbits(64))})
        compiler = self.runner.backend.compiler
        if compiler and not options.static_shapes:
            raise UsageError(f"mode {compiler.mode} needs static_shapes; drop one of them")
        if options.stop_strings:
            self.tokenizer.require("stop_strings")
        for word in options.bad_words_ids:
            self.tokenizer.check_ids(word, "bad_words_ids")
        if given.get("eos_token_id") is not None and options.eos_token_id:
            self.tokenizer.check_ids(options.eos_token_id, "eos_token_id")
        prompts = encode(options.valid_sequence_lengths)
        requests = make_requests(prompts, options, self.loaded.model, self.cache_manager)
        max_running, shape = self._plan_cache(requests, options) if requests else (0, CacheShape(0, 0))
        for name, reason in inactive.items():
            self._notice_once(f"{name} has no effect: {reason}")
        return CallPlan(requests, options, inactive, max_running, shape)

    def _plan_cache(self, requests: list[Request], options: Options, result_bytes: int = 0) -> tuple[int, CacheShape]:
        weight_bytes = self.loaded.weight_store.pending_bytes
        planned = plan_cache(requests, options, self.runner, self.cache_manager, weight_bytes, result_bytes)
        trained_length = self.loaded.info.trained_length
        if trained_length and max(request.max_length for request in requests) > trained_length:
            self._notice_once(f"the model was trained on {trained_length} positions; it may do badly past them")
        return planned

    @contextmanager
    def _running(self, options: Options, cache_shape: CacheShape) -> Iterator[StepExecutor]:
        """Around all the steps of one call."""
        self.loaded.weight_store.load()
        if not options.keeps_cache:
            self.cache_manager.release()
        try:
            yield StepExecutor(self.runner, self.cache_manager, options, cache_shape)
        finally:
            if self.loaded.calibration and not isinstance(sys.exception(), RankError):
                self.loaded.calibration.save(self.group)
            if options.clear_graphs_cache:
                self.runner.graphs.clear()
            if not options.keeps_cache:
                self.release_memory()

    @contextmanager
    def _prefilling(self, token_ids: list[int], result_bytes: int = 0) -> Iterator[tuple[StepExecutor, Request]]:
        """Around a call that generates nothing."""
        request = Request(token_ids, prompt_length=len(token_ids), max_length=len(token_ids))
        options = Options()
        _, shape = self._plan_cache([request], options, result_bytes)
        with self._running(options, shape) as steps:
            steps.reserve(len(token_ids))
            yield steps, request

    def _loop(self, plan: CallPlan, steps: StepExecutor) -> Generator[None, None, None]:
        return GenerationLoop(steps, plan.requests, plan.max_running, self.tokenizer, self._drafter(plan)).run()

    def _drafter(self, plan: CallPlan) -> Drafter | None:
        options = plan.options
        source = options.assistant_model
        if source is None:
            return PromptLookup(options.num_draft_tokens) if options.num_draft_tokens else None
        if self.assistant is None or self.assistant.source != source:
            self.assistant = Assistant.open(source, self.loaded)
        manager = self.assistant.cache_manager
        if manager.cache and not options.reuse_prefix:
            manager.cache.reset()
        steps = StepExecutor(self.assistant.runner, manager, options, plan.cache_shape)
        return DraftModel(steps, self.loaded.model.vocab_size)

    def _stream_pieces(self, plan: CallPlan) -> Generator[str, None, None]:
        """Holds the engine only during a step, so a paused or forgotten stream blocks nobody."""
        [request] = plan.requests
        detokenizer = IncrementalDetokenizer(self.tokenizer)

        def run() -> Generator[None, None, None]:
            with self._running(plan.options, plan.cache_shape) as steps:
                yield from self._loop(plan, steps)

        loop = run()
        try:
            while not request.finish_reason:
                with self._exclusive():
                    next(loop)
                    piece = detokenizer.next_piece(request.new_tokens, is_final=request.finish_reason is not None)
                if piece:
                    yield piece
        finally:
            with self._lock:
                loop.close()

    def _completion(self, request: Request, plan: CallPlan, started: float) -> Completion:
        assert request.finish_reason
        logits = torch.stack(request.logits) if request.logits else None
        request.logits = []  # The plan outlives this request, and must not hold a second copy.
        return Completion(
            self.tokenizer.decode(request.new_tokens),
            request.new_tokens,
            request.finish_reason,
            logits,
            dict(plan.inactive),
            [moment - started for moment in request.token_times],
        )

    def _notice_once(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            notice(message)
