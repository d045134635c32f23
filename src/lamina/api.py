"""A loaded model, and the calls that users make on it."""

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
from lamina.config import Settings
from lamina.engine.beams import beam_search
from lamina.engine.decoding import Decoding
from lamina.engine.options import Options
from lamina.engine.request import Request, length_limit, plan_cache, plan_sequences
from lamina.engine.resolve import Path, resolve
from lamina.engine.sequence import Completion, Sequence
from lamina.engine.speculation import Drafter, DraftModel, PromptLookup
from lamina.engine.stepper import Stepper
from lamina.engine.text import Text, TextStream, is_conversation
from lamina.errors import RankError, UsageError, notice
from lamina.loader.loaded_model import LoadedModel
from lamina.loader.open import open_model
from lamina.runner import ModelRunner
from lamina.utils import devices, host


@dataclass(frozen=True)
class Stats:
    weight_bytes: int
    cache_bytes: int  # allocated now
    cache_allocations: int  # since loading
    graphs_recorded: int  # since loading


@dataclass(frozen=True)
class _Assistant:
    """A draft model, with a cache and graphs of its own so that its engine stays free for other calls."""

    key: Any
    loaded: LoadedModel
    runner: ModelRunner
    pool: KVCacheManager


class Engine:
    """Made by `lamina.load`. Several threads may call one engine; their calls take turns."""

    def __init__(self, loaded: LoadedModel, runner: ModelRunner | None = None) -> None:
        """Reads no weights: the first call does, after it has checked its arguments."""
        self._loaded = loaded
        self._text = Text(loaded.tokenizer, loaded.model.vocab_size)
        self._runner = runner or loaded.new_runner()
        self._pool = KVCacheManager(
            loaded.layout, loaded.settings.max_batch_size, loaded.settings.max_cache_len, loaded.model.group
        )
        self._path = Path(
            loaded.kernels is not None, loaded.model.written_in_ops, loaded.model.is_rotary, self._runner.pads
        )
        self._assistant: _Assistant | None = None
        self._lock = threading.RLock()
        self._noticed: set[str] = set()

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None if the checkpoint has none."""
        return self._loaded.tokenizer

    @property
    def stats(self) -> Stats:
        pool = self._pool
        return Stats(self._loaded.loader.nbytes, pool.nbytes, pool.allocations, self._runner.graphs_recorded)

    def generate(self, prompts: Any, generation_config: Any = None, **options: Any) -> list[Completion]:
        """Completes a string, a list of strings or of token-id lists, or a left-padded tensor of ids.

        Returns `num_return_sequences` completions for each prompt, in the prompts' order.
        """
        return list(self._completions(prompts, generation_config, options))

    def chat(self, messages: Any, generation_config: Any = None, **options: Any) -> Completion:
        """Answers a list of {"role": ..., "content": ...} through the model's chat template."""
        with self._turn():
            if self._options(generation_config, options)[0].num_return_sequences > 1:
                raise UsageError("chat returns one completion; drop num_return_sequences, or use generate")
            return self.generate([self._text.conversation(messages)], generation_config, **options)[0]

    def stream(self, prompt: Any, generation_config: Any = None, **options: Any) -> Generator[str, None, None]:
        """Yields the text for one prompt, or one list of messages, as it is generated."""

        def tokenise(lengths: tuple[int, ...] | None) -> list[list[int]]:
            return self._text.prompts([self._text.conversation(prompt)] if is_conversation(prompt) else prompt, lengths)

        with self._turn():
            self._text.require_tokenizer("stream")
            request = self._request(tokenise, generation_config, options)
        if len(request.sequences) != 1 or request.options.num_beams > 1:
            raise UsageError("stream follows one text; use generate for several prompts, sequences or beams")
        return self._pieces(request)

    def logits(self, token_ids: Any) -> Tensor:
        """Float32 [len, vocab]: at each position, the logits for the token after it."""
        with self._turn():
            prompts = self._text.prompts(token_ids)
            limit, source = length_limit(self._loaded.model, self._pool)
            if len(prompts) != 1:
                raise UsageError(f"logits takes one list of token ids, not {len(prompts)}")
            if (length := len(prompts[0])) > limit:
                raise UsageError(f"{length} tokens are too many: {source} is {limit}; shorten the input")
            sequence, options, vocab = Sequence(prompts[0], length, length), Options(), self._text.vocab_size
            _, extent = self._plan([sequence], options, 4 * length * vocab)
            logits, filled = torch.empty(length, vocab, dtype=torch.float32), 0
            with self._stepper(options, extent) as stepper:
                stepper.reserve(length)
                rows = range(stepper.cache.extent.rows)
                row = min(rows, key=lambda row: (row in self._pool.owners, stepper.held(row)))
                self._pool.owners.pop(row, None)
                stepper.cache.crop(row, 0)
                for _, chunk in stepper.prefill({row: sequence}, every_position=True):
                    logits[filled : filled + len(chunk)] = chunk
                    filled += len(chunk)
            return logits

    def _completions(self, prompts: Any, config: Any, call: Mapping[str, Any]) -> Generator[Completion, None, None]:
        """In order, each as soon as it and those before it are done. It holds the engine until it is closed."""
        started = time.perf_counter()
        with self._turn():
            request = self._request(lambda lengths: self._text.prompts(prompts, lengths), config, call)
            if not request.sequences:
                return
            with self._stepper(request.options, request.extent) as stepper:
                if request.options.num_beams > 1:
                    for sequence in beam_search(stepper, request.sequences, request.width, self._text):
                        yield self._completion(sequence, request, started)
                    return
                with closing(self._decoding(request, stepper)) as steps:
                    for sequence in request.sequences:
                        while not sequence.finish_reason:
                            next(steps)
                        yield self._completion(sequence, request, started)

    def _read(self, token_ids: list[int]) -> None:
        """Runs tokens through the model, for whatever is watching it."""
        with self._turn():
            sequence, options = Sequence(token_ids, len(token_ids), len(token_ids)), Options()
            with self._stepper(options, self._plan([sequence], options)[1]) as stepper:
                stepper.reserve(len(token_ids))
                stepper.cache.reset()
                list(stepper.prefill({0: sequence}))

    def _prepare(self) -> None:
        """Reads the weights, and allocates a cache whose size is fixed."""
        with self._turn():
            pool, loader = self._pool, self._loaded.loader
            fixed = CacheShape(pool.max_rows, pool.max_length) if pool.max_rows and pool.max_length else None
            if fixed:
                what = f"the model with a cache of {fixed.rows} x {fixed.capacity} tokens"
                needed = loader.pending_bytes + pool.layout.device_bytes(fixed)
                devices.require_memory(pool.layout.device, what, needed, "lower max_batch_size or max_cache_len")
            loader.load()
            if fixed:
                pool.reserve(fixed)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock, host.torch_threads(self._loaded.threads):
            yield

    def _options(self, config: Any, call: Mapping[str, Any]) -> tuple[Options, dict[str, str]]:
        if config is not None and not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
            raise UsageError(f"generation_config cannot be {config!r:.40}; give a GenerationConfig, or use keywords")
        given = {} if config is None else config if isinstance(config, Mapping) else vars(config)
        return resolve(call, given, self._loaded.generation_settings, self._path)

    def _request(
        self, tokenise: Callable[[tuple[int, ...] | None], list[list[int]]], config: Any, call: Mapping[str, Any]
    ) -> Request:
        options, inactive = self._options(config, call)
        if options.do_sample and options.seed is None and self._pool.group.size > 1:
            options = options.model_copy(update={"seed": self._pool.group.first(secrets.randbits(64))})
        if self._runner.compiler and not options.static_shapes:
            raise UsageError(f"mode {self._runner.compiler.mode} needs static_shapes; drop one of them")
        if options.stop_strings:
            self._text.require_tokenizer("stop_strings")
        for word in options.bad_words_ids:
            self._text.check_range(word, "bad_words_ids")
        if call.get("eos_token_id") is not None and options.eos_token_id:
            self._text.check_range(options.eos_token_id, "eos_token_id")
        sequences = plan_sequences(tokenise(options.valid_sequence_lengths), options, self._loaded.model, self._pool)
        width, extent = self._plan(sequences, options) if sequences else (0, CacheShape(0, 0))
        for name, reason in inactive.items():
            self._notice_once(f"{name} has no effect: {reason}")
        return Request(sequences, options, inactive, width, extent)

    def _plan(self, sequences: list[Sequence], options: Options, result_bytes: int = 0) -> tuple[int, CacheShape]:
        loaded = self._loaded
        plan = plan_cache(sequences, options, self._runner, self._pool, loaded.loader.pending_bytes, result_bytes)
        if loaded.trained_length and max(sequence.max_length for sequence in sequences) > loaded.trained_length:
            self._notice_once(f"the model was trained on {loaded.trained_length} positions; it may do badly past them")
        return plan

    @contextmanager
    def _stepper(self, options: Options, extent: CacheShape) -> Iterator[Stepper]:
        self._loaded.loader.load()
        if not options.keeps_cache:
            self._pool.release()
        try:
            yield Stepper(self._runner, self._pool, options, extent)
        finally:
            if self._loaded.flow and not isinstance(sys.exception(), RankError):
                self._loaded.flow.save(self._pool.group)
            if options.clear_graphs_cache:
                self._runner.drop_graphs()
            if not options.keeps_cache:
                self._pool.release()
                self._runner.drop_buffers()
                if self._assistant:
                    self._assistant.pool.release()

    def _decoding(self, request: Request, stepper: Stepper) -> Generator[None, None, None]:
        return Decoding(stepper, request.sequences, request.width, self._text, self._drafter(request)).steps()

    def _drafter(self, request: Request) -> Drafter | None:
        options = request.options
        if options.assistant_model is None:
            return PromptLookup(options.draft_tokens) if options.draft_tokens else None
        if self._assistant is None or self._assistant.key != options.assistant_model:
            self._assistant = self._open_assistant(options.assistant_model)
        assistant = self._assistant
        if assistant.pool.cache and not options.reuse_prefix:
            assistant.pool.cache.reset()
        stepper = Stepper(assistant.runner, assistant.pool, options, request.extent)
        return DraftModel(stepper, self._text.vocab_size)

    def _open_assistant(self, model: Any) -> _Assistant:
        if isinstance(model, Engine):
            loaded = model._loaded
        else:
            own = self._loaded.settings
            shared = own.model_dump(include={"device", "mode", "threads"})
            loaded = open_model(model, Settings.of(shared | {"quant": "none", "parallel": "none"}))
        if loaded.tokenizer and self.tokenizer:
            same_tokens = loaded.tokenizer.get_vocab() == self.tokenizer.get_vocab()
        else:
            same_tokens = loaded.model.vocab_size == self._text.vocab_size
        if not same_tokens:
            raise UsageError("assistant_model has another vocabulary; choose a smaller model with the same tokenizer")
        if not all(spec.can_roll_back for spec in loaded.layout.specs):
            raise UsageError("assistant_model has recurrent layers, which cannot take back a draft; choose another")
        loaded.loader.load()
        return _Assistant(
            model,
            loaded,
            loaded.new_runner(),
            KVCacheManager(loaded.layout, group=self._pool.group),
        )

    def _pieces(self, request: Request) -> Generator[str, None, None]:
        """Holds the engine only during a step, so a paused or forgotten stream blocks nobody."""
        [sequence], text = request.sequences, TextStream(self._text)

        def steps() -> Generator[None, None, None]:
            with self._stepper(request.options, request.extent) as stepper:
                yield from self._decoding(request, stepper)

        running = steps()
        try:
            while not sequence.finish_reason:
                with self._turn():
                    next(running)
                    piece = text.piece(sequence.new_tokens, final=sequence.finish_reason is not None)
                if piece:
                    yield piece
        finally:
            with self._lock:
                running.close()

    def _completion(self, sequence: Sequence, request: Request, started: float) -> Completion:
        assert sequence.finish_reason
        logits, sequence.logits = sequence.logits, []
        return Completion(
            self._text.decode(sequence.new_tokens),
            sequence.new_tokens,
            sequence.finish_reason,
            torch.stack(logits) if logits else None,
            dict(request.inactive),
            [moment - started for moment in sequence.times],
        )

    def _notice_once(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            notice(message)


def load(model: Any, **settings: Any) -> Engine:
    """Loads a hub id or a folder. `docs/generation.md` lists the settings."""
    engine = Engine(open_model(model, Settings.of(settings), loads_next=True))
    engine._prepare()
    return engine
