"""What the loop works on. A call has a request for each text that it wants, and a request has a sequence, or beams."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from lamina.cache import CacheShape
from lamina.engine.completion import FinishReason, TokenLogprob
from lamina.engine.graph_keys import StepOptions
from lamina.engine.options import Options

if TYPE_CHECKING:
    from numpy.random import Generator
    from torch import Tensor

    from lamina.engine.beams import BeamSearch
    from lamina.engine.detokenizer import Detokenizer
    from lamina.engine.grammar import GrammarState
    from lamina.engine.speculation import Drafter

NEVER = 2**62


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then what has been generated
    slot: int | None = None
    num_computed_tokens: int = 0
    parent_slot: int | None = None  # Until it has a slot, a new beam is a fork of this one.
    finish_reason: FinishReason | None = None
    detokenizer: "Detokenizer | None" = None
    grammar: "GrammarState | None" = None
    # For each new token:
    token_times: list[float] = field(default_factory=list)
    logits: list["Tensor"] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)

    @property
    def num_pending_tokens(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    def fork(self) -> "Sequence":
        return Sequence(
            self.tokens[:],
            parent_slot=self.slot,
            detokenizer=self.detokenizer.fork() if self.detokenizer else None,
            grammar=self.grammar.fork() if self.grammar else None,
            token_times=self.token_times[:],
            logits=self.logits[:],
            logprobs=self.logprobs[:],
        )


@dataclass(eq=False)
class Request:
    call: "Call"
    index: int  # in its call
    sequences: list[Sequence]
    prompt_length: int
    max_length: int
    salt: bytes = b""  # See `KVCacheManager`.
    generator: "Generator | None" = None
    beam_search: "BeamSearch | None" = None
    # A request that generates nothing wants the logits from `first_logit` on. `on_logits` gets them chunk by chunk,
    # and returns what to send to the caller.
    first_logit: int | None = None
    on_logits: "Callable[[Tensor, int], Any] | None" = None
    prompt_logprobs: list[TokenLogprob] | None = None  # so far, if they are wanted
    pause_length: int = NEVER  # It waits at this length, for the reader of its stream.
    cached_tokens: int | None = None  # of the prompt, when it was first admitted
    draft_state: Any = None  # its drafter's
    # The scheduler's:
    has_run: bool = False  # since it was admitted
    last_step: int = 0  # that was its turn, or after which it was admitted
    num_preemptions: int = 0
    checkpoints: set[int] = field(default_factory=set)  # A step ends at each of these lengths, for a snapshot.

    @property
    def is_paused(self) -> bool:
        return len(self.sequences[0].tokens) >= self.pause_length

    @property
    def is_scoring_prompt(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < self.prompt_length - 1

    def first_wanted_logit(self, sequence: Sequence) -> int:
        if self.is_scoring_prompt:
            return len(self.prompt_logprobs or [])
        return len(sequence.tokens) - 1 if self.first_logit is None else self.first_logit

    def is_decoding(self, sequence: Sequence) -> bool:
        return sequence.num_computed_tokens >= self.prompt_length and sequence.num_pending_tokens == 1


@dataclass(frozen=True)
class Output:
    request_index: int
    value: Any
    is_last: bool  # of its request


@dataclass(eq=False)
class Call:
    """Requests that were submitted together. They have the same options, and fail or are cancelled together."""

    options: Options
    step_options: StepOptions
    cache_shape: CacheShape  # for as many of its sequences as may run at once
    min_cache_shape: CacheShape  # that it cannot run without
    started: float = 0.0
    inactive: dict[str, str] = field(default_factory=dict)  # option: why it has no effect
    drafter: "Drafter | None" = None
    # For batch invariance where the kernels lack it: each sequence has steps of its own, always cut alike.
    runs_alone: bool = False
    # For a benchmark: all its sequences run at once, and none decodes before all are prefilled.
    is_lockstep: bool = False
    is_streamed: bool = False  # It sends a `Delta` for each token.
    # For a stream: a weak reference to it, so that dropping the stream ends the call.
    reader: Callable[[], object] | None = None

    waiting: deque[Request] = field(default_factory=deque)
    num_requests: int = 0
    num_running: int = 0
    is_suspect: bool = False  # It was in a shared step that failed, and so shares no more.
    outputs: "SimpleQueue[Output | BaseException]" = field(default_factory=SimpleQueue)
    wake: Callable[[], None] | None = None  # tells an asyncio task of an output

    def add(self, request: Request) -> None:
        self.waiting.append(request)
        self.num_requests += 1

    @property
    def is_abandoned(self) -> bool:
        return self.reader is not None and self.reader() is None

    def send(self, output: Output | BaseException) -> None:
        self.outputs.put(output)
        if wake := self.wake:
            wake()
