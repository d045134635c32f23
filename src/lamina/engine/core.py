"""The engine behind `lamina.Engine`, the commands and the benchmarks. None of it is public."""

import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lamina.cache import CacheShape
from lamina.config import Settings
from lamina.engine.assistant import Assistant
from lamina.engine.chat import SWITCHES, ChatTemplate, is_batch_of_conversations, is_conversation
from lamina.engine.completion import Completion
from lamina.engine.draft_policy import DraftPolicy
from lamina.engine.job import Job
from lamina.engine.leader import Leader, follow
from lamina.engine.loop import EngineLoop
from lamina.engine.options import Options
from lamina.engine.planning import LOGIT_BYTES, Planner
from lamina.engine.prompts import encode_pairs, encode_prompts, finds_padding
from lamina.engine.request import Call, Output
from lamina.engine.resolve import Resolved, is_option, resolve
from lamina.engine.sizing import shape_within
from lamina.engine.speculation import PromptLookup
from lamina.engine.stats import Stats
from lamina.engine.stream import Stream
from lamina.engine.tokenizer import Tokenizer
from lamina.engine.worker import Worker
from lamina.errors import UsageError
from lamina.loader.loaded_model import LoadedModel
from lamina.runner import ModelRunner

OptionValues = Mapping[str, Any]
LOAD_SLICE_SECONDS = 0.1  # Between two slices, an interrupt ends the loading.


class EngineCore:
    """Each method plans a call on the caller's thread, submits it to the loop, and waits for its outputs.

    A call has `options` of its own, which override those of a `config`.
    """

    def __init__(
        self, loaded: LoadedModel, runner: ModelRunner | None = None, *, inline: bool = False, lockstep: bool = False
    ) -> None:
        """Reads no weights: the first call does. `Worker` explains `inline`, and `Call.is_lockstep` the other."""
        self.loaded = loaded
        self.group = loaded.model.group
        self.tokenizer = Tokenizer(loaded.info.tokenizer, loaded.model.vocab_size)
        self.template = ChatTemplate(self.tokenizer)
        self.runner = runner or ModelRunner(loaded.model, loaded.backend)
        self.loop = EngineLoop(loaded, self.runner, loaded.free_memory)
        self.cache_manager = self.loop.manager
        self.worker = Worker(self.loop, inline=inline or self.group.world_size > 1)
        self.assistant: Assistant | None = None
        self._prompt_lookup = PromptLookup(DraftPolicy(is_timed=loaded.model.group.world_size == 1))
        self._planner = Planner(loaded, self.tokenizer, self.runner, self.cache_manager, lockstep)

    @classmethod
    def for_prefill(cls, loaded: LoadedModel) -> "EngineCore":
        """For comparing models' logits: it computes only what its caller asks for, and its cache has no set size."""
        return cls(replace(loaded, settings=Settings.of({})), inline=True)

    @property
    def stats(self) -> Stats:
        return Stats.of(self.loop, self.loaded.weight_store.nbytes)

    @property
    def context_length(self) -> int:
        return self._planner.context_length

    def load(self) -> None:
        """Reads the weights now, and allocates the cache if its size is fixed."""
        settings = self.loaded.settings
        if not (settings.max_batch_size and settings.max_cache_len):
            self._load_weights()
            return
        shape = shape_within(settings, CacheShape(settings.max_batch_size, settings.max_cache_len))
        what = f"the model with a cache of {shape.num_slots} x {shape.capacity} tokens"
        needed = self.loaded.weight_store.pending_bytes + self.loaded.cache_layout.device_bytes(shape)
        self.runner.backend.require_memory(what, needed, "lower max_batch_size or max_cache_len")
        self._load_weights()
        self.worker.run(partial(self.cache_manager.grow, shape))

    def release_memory(self) -> None:
        """No call may be in flight."""
        self.worker.run(self.loop.release_memory)
        if self.assistant:
            self.worker.run(self.assistant.release_memory)

    def resolve_options(self, options: OptionValues, config: OptionValues | None = None) -> Options:
        return self._resolve(options, config).options

    def plan(
        self, prompts: Any, options: OptionValues, config: OptionValues | None = None, is_streamed: bool = False
    ) -> Call:
        """Checks and sizes a call of `generate` without running it."""
        with self.worker.turn():
            started = time.perf_counter()
            resolved = self._resolve(options, config)
            encoded = encode_prompts(self.tokenizer, prompts, resolved.options, resolved.pad_token_id)
            if finds_padding(prompts, resolved.options, resolved.pad_token_id):
                resolved.inactive.pop("pad_token_id", None)
            return self._plan(encoded, resolved, [False] * len(encoded), started, is_streamed)

    def plan_chat(self, conversations: list[Any], options: OptionValues, config: OptionValues | None = None) -> Call:
        """Beside options, it takes `tools`, `chat_template_kwargs`, and by their names the template's variables."""
        with self.worker.turn():
            call = self._plan_chat(conversations, options, config, is_streamed=False)
        if call.options.num_return_sequences > 1:
            raise UsageError("chat returns one completion; drop num_return_sequences, or use generate")
        return call

    def generate(
        self, prompts: Any, options: OptionValues, config: OptionValues | None = None
    ) -> Generator[Completion, None, None]:
        with self.worker.turn():
            yield from self.completions(self.plan(prompts, options, config))

    def completions(self, call: Call) -> Generator[Completion, None, None]:
        """In order, each as soon as it and those before it are done."""
        done: dict[int, list[Completion]] = {}
        num_yielded = 0
        with closing(self._outputs(call)) as outputs:
            for output in outputs:
                done[output.request_index] = output.value
                while num_yielded in done:
                    yield from done.pop(num_yielded)
                    num_yielded += 1

    async def completions_async(self, plan: Callable[[], Call]) -> list[Completion]:
        def prepare() -> Call:
            call = plan()
            self._load_weights(call)
            return call

        call = await self.worker.call_async(prepare)
        if not call.num_requests:
            return []
        try:
            self.worker.submit(call)
            outputs = [await self.worker.receive_async(call) for _ in range(call.num_requests)]
        except BaseException:
            self.worker.cancel(call)
            raise
        outputs.sort(key=lambda output: output.request_index)
        return [completion for output in outputs for completion in output.value]

    def stream(self, prompt: Any, options: OptionValues, config: OptionValues | None = None) -> Stream:
        """Checks its arguments at once."""
        with self.worker.turn():
            self.tokenizer.require("stream")
            if is_conversation(prompt):
                call = self._plan_chat([prompt], options, config, is_streamed=True)
            else:
                call = self.plan(prompt, options, config, is_streamed=True)
        if call.num_requests != 1 or call.options.num_beams > 1:
            raise UsageError("stream follows one text; use generate for several prompts, sequences or beams")
        return Stream(self.worker, call, self._submit)

    def prepare(self, prompts: Any, options: OptionValues, config: OptionValues | None, is_streamed: bool) -> Job:
        conversations = [prompts] if is_conversation(prompts) else prompts
        with self.worker.turn():
            if is_batch_of_conversations(conversations) and all(map(is_conversation, conversations)):
                call = self._plan_chat(conversations, options, config, is_streamed)
            else:
                call = self.plan(prompts, options, config, is_streamed)
            if call.options.num_beams > 1:
                raise UsageError("a job cannot search with beams; use generate, or num_beams=1")
            self._load_weights(call)
        return Job(self.worker, call)

    @contextmanager
    def lead(self) -> Iterator[threading.Event]:
        if self.group.world_size == 1:
            yield threading.Event()
            return
        if self.group.rank != 0:
            raise UsageError("only rank 0 can lead; the other ranks must call follow")
        self._load_weights()
        inline = self.worker
        leader = Leader(self.loop, self.group, self._plan_on_every_rank)
        self.worker = leader
        try:
            with leader.leading():
                yield leader.has_lost_a_rank
        finally:
            self.worker = inline

    def follow(self) -> None:
        if self.group.rank == 0:
            raise UsageError("rank 0 has nobody to follow; it must call lead")
        self._load_weights()
        self.worker.run(partial(follow, self.loop, self.group, self._plan_on_every_rank))

    def logits(self, token_ids: Any) -> Tensor:
        prompts = encode_prompts(self.tokenizer, token_ids, Options())
        if len(prompts) != 1:
            raise UsageError(f"logits takes one list of token ids, not {len(prompts)}")
        shape = (len(prompts[0]), self.tokenizer.vocab_size)
        result: list[Tensor] = []

        def store(chunk: Tensor, first: int) -> None:
            if not result:
                result.append(torch.empty(shape, dtype=torch.float32))
            result[0][first : first + len(chunk)] = chunk

        list(self.prefill(prompts[0], store, result_bytes=LOGIT_BYTES * shape[0] * shape[1]))
        return result.pop()

    def score(self, contexts: Any, continuations: Any, batch_invariant: bool = False) -> list[list[float]]:
        options = self._resolve({"batch_invariant": batch_invariant}, None, {}).options
        pairs = encode_pairs(self.tokenizer, contexts, continuations)
        scored = [(index, context + new) for index, (context, new) in enumerate(pairs) if new]
        results: list[list[float]] = [[] for _ in pairs]
        self._refuse_while_leading()
        with self.worker.turn():
            call = self._planner.prefill([tokens[:-1] for _, tokens in scored], options)
            for index, tokens in scored:
                first_logit = len(pairs[index][0]) - 1
                self._planner.add_prefill(call, tokens[:-1], first_logit, partial(_log_probabilities, tokens))
            for output in self._outputs(call):
                results[scored[output.request_index][0]] += output.value
        return results

    def prefill(
        self,
        tokens: list[int],
        on_logits: Callable[[Tensor, int], Any] | None = None,
        *,
        first_logit: int = 0,
        prompt_length: int | None = None,
        chunk_size: int | None = None,
        result_bytes: int = 0,
    ) -> Generator[Any, None, None]:
        """Generates nothing. Yields what `on_logits` makes of each chunk's logits and its first position."""
        self._refuse_while_leading()
        with self.worker.turn():
            options = Options(reuse_prefix=False, prefill_chunk_size=chunk_size)
            call = self._planner.prefill([tokens], options, result_bytes)
            self._planner.add_prefill(call, tokens, first_logit if on_logits else len(tokens), on_logits, prompt_length)
            with closing(self._outputs(call)) as outputs:
                yield from (output.value for output in outputs if output.value is not None)

    def _refuse_while_leading(self) -> None:
        if isinstance(self.worker, Leader):
            raise UsageError("the ranks that follow repeat only calls that generate; use prompt_logprobs instead")

    def _outputs(self, call: Call) -> Generator[Output, None, None]:
        unfinished = call.num_requests
        if not unfinished:
            return
        with self.worker.turn():
            try:
                self._submit(call)
                while unfinished:
                    output = self.worker.receive(call)
                    if output.is_last:
                        unfinished -= 1
                    yield output
            finally:
                if unfinished:
                    self.worker.cancel(call)

    def _submit(self, call: Call) -> None:
        self._load_weights(call)
        self.worker.submit(call)

    def _load_weights(self, call: Call | None = None) -> None:
        stores = [self.loaded.weight_store]
        if call and isinstance(call.drafter, Assistant):
            stores.append(call.drafter.weight_store)
        for store in stores:
            while not store.is_loaded:
                self.worker.run(partial(store.load, LOAD_SLICE_SECONDS))

    def _resolve(
        self, options: OptionValues, config: OptionValues | None, checkpoint: OptionValues | None = None
    ) -> Resolved:
        if checkpoint is None:
            checkpoint = self.loaded.info.generation_defaults
        return resolve(options, config or {}, checkpoint, self._planner.capabilities)

    def _plan_chat(
        self, conversations: list[Any], given: OptionValues, config: OptionValues | None, is_streamed: bool
    ) -> Call:
        started = time.perf_counter()
        options = dict(given)
        tools = options.pop("tools", None)
        variables = options.pop("chat_template_kwargs", None)
        named = {name: options.pop(name) for name in given if name in options and self._is_template_variable(name)}
        if named and (variables is None or isinstance(variables, Mapping)):
            variables = {**(variables or {}), **named}
        info = self.loaded.info
        resolved = self._resolve(options, config, info.generation_defaults | {"eos_token_id": info.end_of_turn_ids})
        for name in ("attention_mask", "valid_sequence_lengths"):
            if getattr(resolved.options, name) is not None:
                reason = "a conversation has no padding"
                resolved = replace(resolved, inactive=resolved.inactive | {name: reason})
        prompts = [self.template.encode(messages, tools, variables) for messages in conversations]
        starts_text = [not prompt.continues for prompt in prompts]
        return self._plan([prompt.tokens for prompt in prompts], resolved, starts_text, started, is_streamed)

    def _is_template_variable(self, name: str) -> bool:
        if name in SWITCHES:
            return True
        return not is_option(name) and self.template.uses(name)

    def _plan(
        self,
        prompts: list[list[int]],
        resolved: Resolved,
        starts_text: list[bool],
        started: float,
        is_streamed: bool = False,
    ) -> Call:
        plan = self.worker.plan if isinstance(self.worker, Leader) else self._plan_here
        call = plan(prompts, resolved, starts_text, is_streamed)
        call.started = started
        return call

    def _plan_on_every_rank(self, *arguments: Any) -> Call:
        """Between two steps, where a draft model's weights can be read at once."""
        call = self._plan_here(*arguments)
        if isinstance(call.drafter, Assistant):
            call.drafter.weight_store.load()
        return call

    def _plan_here(
        self, prompts: list[list[int]], resolved: Resolved, starts_text: list[bool], is_streamed: bool
    ) -> Call:
        call = self._planner.generation(prompts, resolved, starts_text, is_streamed)
        source = call.options.assistant_model
        if call.cache_shape.max_draft_tokens and source is None:
            call.drafter = self._prompt_lookup
        elif call.cache_shape.max_draft_tokens:
            assistant = self.assistant
            if assistant is None or assistant.source != source:
                assistant = Assistant(source, self.loaded)
                self.assistant = assistant
            call.drafter = assistant
        return call


def _log_probabilities(tokens: list[int], logits: Tensor, first: int) -> list[float]:
    """Of the tokens that follow the positions from `first` on."""
    targets = torch.tensor(tokens[first + 1 : first + 1 + len(logits)], device=logits.device)
    return (logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(1)).tolist()
